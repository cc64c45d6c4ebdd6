// The sender, if it is given an address, or else the receiver.
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { GCProfiler, getHeapStatistics } from 'node:v8';
import { type Connection, createEngine, type Stream } from 'shardwire';
import type { Footprint } from './footprint.js';

const HUGE_BYTES = 2 ** 30;
const SENDS = 2_000_000;

const [device, address] = process.argv.slice(2) as [string, string | undefined];
const engine = await createEngine({ devices: [device] });

async function sendMany(stream: Stream, message: Uint8Array, count: number): Promise<void> {
  const sendUntilFull = (wanted: number): number => {
    for (let left = wanted; left > 0;) if ((left--, !stream.send(message))) return left;
    return 0;
  };
  for (let left = count; left > 0; left = sendUntilFull(left)) await stream.drain();
  await stream.flush();
}

/** All that this thread allocates meanwhile, the waits for `drain` included. */
async function bytesPerSend(stream: Stream): Promise<number> {
  const message = new Uint8Array(64);
  await sendMany(stream, message, 2 * SENDS);
  const profiler = new GCProfiler();
  const before = getHeapStatistics().used_heap_size;
  profiler.start();
  await sendMany(stream, message, SENDS);
  const collected = profiler
    .stop()
    .statistics.map(
      ({ beforeGC, afterGC }) => beforeGC.heapStatistics.usedHeapSize - afterGC.heapStatistics.usedHeapSize,
    );
  return collected.reduce((sum, bytes) => sum + bytes, getHeapStatistics().used_heap_size - before) / SENDS;
}

/** The longest time between two turns of the event loop, with and without this thread's waits for a core. */
function timeTurns(): { stop(): [stalledMs: number, heldMs: number] } {
  const read = (): number[] => {
    const [, waitedNs] = readFileSync('/proc/thread-self/schedstat', 'utf8').split(' ');
    const now = performance.now();
    return [now, now - Number(waitedNs) / 1e6];
  };
  const maxGaps: [number, number] = [0, 0];
  let last = read();
  const timer = setInterval(() => {
    const clocks = read();
    clocks.forEach((clock, index) => (maxGaps[index] = Math.max(maxGaps[index], clock - last[index])));
    last = clocks;
  }, 1);
  return { stop: () => (clearInterval(timer), maxGaps) };
}

async function watch(who: string, heldBytes: number, transfer: () => Promise<unknown>): Promise<Footprint> {
  globalThis.gc?.();
  const before = process.memoryUsage.rss() - heldBytes;
  const turns = timeTurns();
  await transfer();
  await sleep(5);
  const [stalledMs, heldMs] = turns.stop();
  const extraBytes = 1024 * process.resourceUsage().maxRSS - before - HUGE_BYTES;
  return {
    [`1 GiB write, the ${who}'s extra memory`]: [Math.max(extraBytes, 0) / 2 ** 20, 'MiB'],
    [`1 GiB write, the ${who}'s longest stall`]: [stalledMs, 'ms'],
    [`1 GiB write, the ${who}'s, less waits for a core`]: [heldMs, 'ms'],
  };
}

const next = (stream: Stream): Promise<Buffer> => new Promise((resolve) => stream.onMessage(resolve));

async function send(connection: Connection): Promise<Footprint> {
  const allocated = await bytesPerSend(connection.stream(0));
  const huge = Buffer.allocUnsafeSlow(HUGE_BYTES).fill(7);
  connection.stream(1).send('ready');
  await next(connection.stream(1));
  const write = (): Promise<void> =>
    connection
      .stream(2)
      .write(huge)
      .then(() => connection.stream(2).flush());
  return { 'allocated for a send of 64 B': [allocated, 'B'], ...(await watch('sender', HUGE_BYTES, write)) };
}

async function receive(connection: Connection): Promise<Footprint> {
  connection.stream(0).onView(() => undefined);
  await next(connection.stream(1));
  let huge: Buffer | undefined;
  const footprint = await watch('receiver', 0, async () => {
    connection.stream(1).send('ready');
    huge = await next(connection.stream(2));
  });
  if (huge?.length !== HUGE_BYTES || huge[HUGE_BYTES - 1] !== 7) throw new Error('The message arrived damaged.');
  return footprint;
}

const report = (footprint: Footprint): unknown => process.send?.(footprint);
if (address) report(await send(await engine.connect(address)));
else process.send?.((await engine.listen({}, (connection) => void receive(connection).then(report))).address);
process.on('disconnect', () => process.exit());
