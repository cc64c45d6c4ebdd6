// One device beside node:net, with one thing varied.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Contender } from '../contenders/contender.js';
import { BANDWIDTH, bandwidthOf, CPU, RATE, ROUND_TRIP, sharedMemoryOf } from '../metrics.js';
import { Pair } from '../pair.js';
import { beginSection, keep } from '../record.js';
import { plainCopy } from '../tools.js';
import { compareToFirst, Testbed } from './testbed.js';

const SIZES = [6, 10, 14, 17, 20, 23, 26].map((power) => 2 ** power);
const CONNECTION_COUNTS = [1, 100, 1000];
/** A batch is 500 MiB, and divides among every count of connections. */
const [SMALLER, MIDDLING, LARGER] = [16, 64, 256].map((kib) => ({ messageBytes: kib << 10, batch: 512_000 / kib }));
const IDLE_MS = 5000;
/** V8 goes on collecting and compiling for some seconds after a load. */
const SETTLING_MS = 10_000;

const duel = (device: string): Contender[] => [{ library: 'tuned node:net' }, { library: 'shardwire', device }];

export async function compareModes(device: string): Promise<void> {
  using testbed = new Testbed(device);
  beginSection(`${device} in both progress modes, ${testbed.title}`);
  const subjects = await testbed.start([...duel(device), { library: 'shardwire', device, progress: 'worker' }]);
  await compareToFirst(subjects, [RATE, BANDWIDTH, ROUND_TRIP, CPU]);
  await sleep(SETTLING_MS);
  const pairs = subjects.filter((subject) => subject instanceof Pair);
  const loads = await Promise.all(pairs.map(async (pair) => 100 * (await pair.idleLoad(IDLE_MS))));
  pairs.forEach(({ name }, index) => keep(name, 'idle, of a core', '%', [loads[index]]));
  console.log(`idle, of a core: ${loads.map((load) => `${load.toFixed(2)}%`).join(', ')}`);
}

export async function compareSizes(device: string): Promise<void> {
  using testbed = new Testbed(device);
  beginSection(`${device} by size, ${testbed.title}`);
  const metrics = SIZES.map((messageBytes) =>
    bandwidthOf({ messageBytes, batch: Math.min(2 ** 28 / messageBytes, 500_000) }),
  );
  await compareToFirst(
    await testbed.start([...duel(device), { library: 'zeromq' }], testbed.host ? [] : [plainCopy]),
    metrics,
  );
}

export async function compareConnections(device: string): Promise<void> {
  using testbed = new Testbed(device);
  const writing: Contender[] = testbed.host ? [{ library: 'shardwire', device, sender: 'write' }] : [];
  const subjects = await testbed.start([...duel(device), ...writing]);
  const metrics = testbed.host
    ? [SMALLER, MIDDLING, LARGER].map(bandwidthOf)
    : [bandwidthOf(MIDDLING), sharedMemoryOf(MIDDLING)];
  for (const count of CONNECTION_COUNTS) {
    beginSection(`${device} with ${count} busy connections, ${testbed.title}`);
    for (const subject of subjects) if (subject instanceof Pair) await subject.growTo(count);
    await compareToFirst(subjects, [RATE, ...metrics]);
  }
}

export async function compareOnOneCore(device: string): Promise<void> {
  using testbed = new Testbed(device, ['taskset', '--cpu-list', '0']);
  beginSection(`${device} on one core, ${testbed.title}`);
  await compareToFirst(await testbed.start(duel(device)), [RATE, BANDWIDTH, ROUND_TRIP]);
}

export async function compareWithoutAddon(): Promise<void> {
  using testbed = new Testbed('tcp');
  beginSection(`tcp without the addon, ${testbed.title}`);
  const fallback = { library: 'shardwire', device: 'tcp', withoutAddon: true } as const;
  const subjects = await testbed.start([{ library: 'ordinary node:net' }, fallback, { ...fallback, encrypted: true }]);
  await compareToFirst(subjects, [RATE, BANDWIDTH, ROUND_TRIP, CPU]);
}
