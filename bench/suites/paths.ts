// A cached peek beside a fresh query to OpenSM on a simulated subnet. With `--on-fabric` it is the process that measures.
import { spawnSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { createEngine, type PathQuery } from 'shardwire';
import { Bench } from 'tinybench';
import { digits, median, printTable, withSpread } from '../report.js';

interface Fabric {
  readonly prefix: readonly string[];
  start(): Promise<unknown>;
  stop(): Promise<void>;
}

const FEW = 40;
const MANY = 40_000;
/** So that the clock's cost does not count. */
const PEEKS_PER_TASK = 1000;
/** A prime: each peek is far from the last, and every entry has its turn. */
const STRIDE = 7919;

export async function comparePaths(rounds: number, durationMs: number): Promise<void> {
  const lab = (await import(new URL('../../../test/lab/fabric/fabric.js', import.meta.url).href)) as {
    Fabric: new () => Fabric;
  };
  const fabric = new lab.Fabric();
  try {
    await fabric.start();
    const [command, ...args] = [...fabric.prefix, process.execPath, fileURLToPath(import.meta.url)];
    const { status } = spawnSync(command, [...args, '--on-fabric', String(rounds), String(durationMs)], {
      stdio: 'inherit',
    });
    if (status !== 0) throw new Error('The measurement of paths has failed.');
  } finally {
    await fabric.stop();
  }
}

/** Returns tasks that peek at `count` of its entries. The subnet has few destinations, so the entries differ in their service ids. */
async function fillCache(size: number): Promise<(count: number) => () => void> {
  const { paths } = await createEngine();
  const queries = Array.from({ length: size }, (_, index): PathQuery => ({
    dlid: 16 + (index % 8),
    serviceId: BigInt(1e6 + index),
  }));
  await Promise.all(queries.map((query) => paths.resolve(query)));
  let turn = 0;
  return (count) => () => {
    for (let left = PEEKS_PER_TASK; left > 0; left--) {
      turn = (turn + STRIDE) % count;
      const index = turn * (size / count);
      const query = { dlid: 16 + (index % 8), serviceId: BigInt(1e6 + index) };
      if (paths.peek(query)?.dlid !== query.dlid) throw new Error('A peek has missed.');
    }
  };
}

async function microseconds(task: () => unknown, durationMs: number): Promise<number> {
  const bench = new Bench({ time: durationMs, iterations: 1, warmup: false, throws: true });
  // The event loop has its turns, as in a program.
  bench.add('task', task, { async: true, afterEach: () => new Promise(setImmediate) });
  const [{ result }] = await bench.run();
  if (result.state !== 'completed') throw new Error(`The measurement ended as ${result.state}.`);
  return 1000 * result.latency.p50;
}

async function measure(rounds: number, durationMs: number): Promise<void> {
  const { paths } = await createEngine();
  const [small, large] = [await fillCache(FEW), await fillCache(MANY)];
  const titles = [`${FEW} entries`, `${FEW} of ${MANY} entries`, `all ${MANY} in turn`];
  const tasks = [() => paths.resolve({ dlid: 16 }, { fresh: true }), small(FEW), large(FEW), large(MANY)];
  const figures = tasks.map((): number[] => []);
  for (let round = 0; round <= rounds; round++) {
    for (const [index, task] of tasks.entries()) {
      const figure = (await microseconds(task, durationMs)) / (index === 0 ? 1 : PEEKS_PER_TASK);
      if (round > 0) figures[index].push(figure);
    }
  }
  const [fresh, few] = figures;
  printTable([
    ['paths', 'time', 'a fresh query takes', `to ${FEW} entries`],
    ['fresh query', withSpread(fresh, ' µs')],
    ...titles.map((title, index) => {
      const peeks = figures[index + 1];
      const ratios = [peeks.map((each, round) => fresh[round] / each), peeks.map((each, round) => each / few[round])];
      return [
        `peek, ${title}`,
        `${digits(median(peeks))} µs`,
        withSpread(ratios[0], 'x'),
        index > 0 ? withSpread(ratios[1], 'x') : '',
      ];
    }),
  ]);
}

if (process.argv[2] === '--on-fabric') await measure(Number(process.argv[3]), Number(process.argv[4]));
