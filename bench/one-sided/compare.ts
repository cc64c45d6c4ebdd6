// Puts and gets of 1 MiB from several threads, beside a local copy and messages from the same threads.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { type Connection, createEngine } from 'shardwire';
import { Bench } from 'tinybench';
import { digits, median, printTable, withSpread } from '../report.js';
import { BATCH_PIECES, createMover, IN_FLIGHT, type Mover, type MoverData, PIECE_BYTES, type Way } from './mover.js';

/** 0 stands for the engine thread, on a connection that is not shared. */
const THREAD_COUNTS = [0, 1, 2, 4];

async function keyOf(connection: Connection): Promise<Uint8Array> {
  for await (const key of connection.stream()) return Uint8Array.from(key);
  throw new Error('The owner sent no key.');
}

async function gigabytesPerSecond(movers: readonly Mover[], way: Way, durationMs: number): Promise<number> {
  const bench = new Bench({ time: durationMs, iterations: 1, warmup: false, throws: true });
  bench.add(way, () => Promise.all(movers.map((move) => move(way))), { async: true });
  const [{ result }] = await bench.run();
  if (result.state !== 'completed') throw new Error(`The measurement ended as ${result.state}.`);
  return (movers.length * BATCH_PIECES * PIECE_BYTES) / result.latency.mean / 1e6;
}

async function measureRow(
  connection: Connection,
  threads: number,
  rounds: number,
  durationMs: number,
): Promise<string[]> {
  const key = await keyOf(connection);
  const workers = Array.from({ length: threads }, (_, index) => {
    const workerData: MoverData = { handle: connection.share(), key, index };
    return new Worker(new URL('mover.js', import.meta.url), { workerData });
  });
  const movers = workers.map((worker): Mover => (way) => {
    worker.postMessage(way);
    return once(worker, 'message');
  });
  if (threads === 0) movers.push(await createMover(connection, key, 0));

  const ways: Way[] = [connection.device === 'shm' ? 'copy' : 'send', 'put', 'get'];
  const figures = ways.map((): number[] => []);
  for (let round = 0; round <= rounds; round++) {
    for (const [index, way] of ways.entries()) {
      const figure = await gigabytesPerSecond(movers, way, durationMs);
      if (round > 0) figures[index].push(figure);
    }
  }
  await Promise.all(workers.map((worker) => worker.terminate()));
  await connection.close();
  const [reference, ...others] = figures;
  return [
    threads === 0 ? 'the engine thread' : `${threads} attached`,
    withSpread(reference, ' GB/s'),
    ...others.flatMap((values) => [
      `${digits(median(values))} GB/s`,
      withSpread(
        values.map((value, round) => value / reference[round]),
        'x',
      ),
    ]),
  ];
}

export async function compareOneSided(device: string, rounds: number, durationMs: number): Promise<void> {
  const regionBytes = Math.max(...THREAD_COUNTS) * IN_FLIGHT * PIECE_BYTES;
  const owner = fork(new URL('owner.js', import.meta.url), [device, String(regionBytes)]);
  const [address] = (await once(owner, 'message')) as [string];
  const engine = await createEngine({ devices: [device] });
  const rows = [[`${device}, 1 MiB`, device === 'shm' ? 'local copy' : 'messages', 'put', 'ratio', 'get', 'ratio']];
  for (const threads of THREAD_COUNTS)
    rows.push(await measureRow(await engine.connect(address), threads, rounds, durationMs));
  printTable(rows);
  await engine.close();
  owner.disconnect();
}
