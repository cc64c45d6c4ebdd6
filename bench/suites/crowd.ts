// What thousands of idle connections cost: to make, to keep, and to the one that is busy.
import { setTimeout as sleep } from 'node:timers/promises';
import { BANDWIDTH, RATE, ROUND_TRIP, SMALL_MESSAGES } from '../metrics.js';
import { Pair } from '../pair.js';
import { beginSection, keep } from '../record.js';
import { digits, printTable, withSpread } from '../report.js';
import { Results } from '../results.js';

const CROWDS = { shm: 1000, tcp: 5000, udp: 5000 };
const METRICS = [RATE, BANDWIDTH, ROUND_TRIP];
const SET_UP_ROUNDS = 3;
/** A whole number of heartbeats. */
const IDLE_MS = 30_000;
const IDLE_WINDOWS = 3;
/** V8 collects and shrinks its heap after a load, mostly within this time. */
const SETTLING_MS = 25_000;

export async function measureCrowds(rounds: number, durationMs: number): Promise<void> {
  const columns = [
    ['', 'connections', 'memory, each', 'idle, of a core', 'set-up', 'to a tenth as many'].concat(
      METRICS.map(({ title }) => `${title}, to none`),
    ),
  ];
  for (const [device, count] of Object.entries(CROWDS)) columns.push(await measure(device, count, rounds, durationMs));
  printTable(columns[0].map((_, row) => columns.map((column) => column[row])));
}

async function measure(device: string, count: number, rounds: number, durationMs: number): Promise<string[]> {
  beginSection(`${count} idle connections over ${device}`);
  const [alone, crowded] = await Promise.all([0, 1].map(() => Pair.start({ library: 'shardwire', device })));
  const resident = (): Promise<number[]> =>
    Promise.all([crowded.client, crowded.server].map((side) => side.call('residentBytes')));
  await crowded.server.call('expectCrowd');
  const before = await resident();
  await crowded.client.call('crowd', count);
  const eachBytes = Math.max(...(await resident()).map((bytes, side) => bytes - before[side])) / count;
  await sleep(SETTLING_MS);
  const idles = [];
  for (let window = 0; window < IDLE_WINDOWS; window++) idles.push(100 * (await crowded.idleLoad(IDLE_MS)));

  const [setUps, growths]: number[][] = [[], []];
  const setUp = async (size: number): Promise<number> => {
    await crowded.client.call('crowd', 0);
    await resident();
    return crowded.client.call('crowd', size);
  };
  for (let round = 0; round < SET_UP_ROUNDS; round++) {
    const [fewMs, manyMs] = [await setUp(count / 10), await setUp(count)];
    setUps.push(manyMs / 1000);
    growths.push(manyMs / fewMs);
  }

  for (const pair of [alone, crowded]) await pair.measure(SMALL_MESSAGES, 1000);
  const results = await Results.gather([alone, crowded], METRICS, rounds, durationMs);
  for (const pair of [alone, crowded]) pair.stop();
  keep(crowded.name, 'memory, each', 'KiB', [eachBytes / 1024]);
  keep(crowded.name, 'idle, of a core', '%', idles);
  keep(crowded.name, 'set-up', 's', setUps);
  return [
    device,
    String(count),
    `${digits(eachBytes / 1024)} KiB`,
    withSpread(idles, '%'),
    withSpread(setUps, ' s'),
    withSpread(growths, 'x'),
    ...METRICS.map((metric) => withSpread(results.ratios(crowded, alone, metric), 'x')),
  ];
}
