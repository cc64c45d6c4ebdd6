// `npm run bench`: each device in both progress modes, beside hand-tuned node:net.
import { availableParallelism, cpus, release } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseArgs } from 'node:util';
import { measureCrowds } from './crowd.js';
import { compareBetweenHosts } from './hosts.js';
import { compareOneSided } from './one-sided/compare.js';
import { Pair } from './pair.js';
import { comparePaths } from './paths.js';
import { compareRails } from './rails.js';
import { BANDWIDTH, CPU, digits, median, printTable, RATE, Results, ROUND_TRIP, withSpread } from './report.js';

const USAGE =
  'Usage: npm run bench -- [--device shm|tcp] [--suite messages|one-sided|crowd|hosts|rails|paths] [--rounds 9] [--ms 400]';
const BASELINE_SOCKETS: Record<string, 'unix' | 'tcp' | undefined> = { shm: 'unix', tcp: 'tcp' };
const SUITES: Record<string, typeof compare | undefined> = { messages: compare, 'one-sided': compareOneSided };
/** These take long, or need root or Debian packages. They run only when they are named. */
const LAB_SUITES: Record<string, typeof comparePaths | undefined> = {
  crowd: measureCrowds,
  hosts: compareBetweenHosts,
  rails: compareRails,
  paths: comparePaths,
};
const METRICS = [RATE, BANDWIDTH, ROUND_TRIP, CPU];
const IDLE_MS = 5000;

function usage(): never {
  console.error(USAGE);
  process.exit(2);
}

function readOptions(): { devices: string[]; suites: string[]; rounds: number; durationMs: number } {
  try {
    const { values } = parseArgs({
      options: {
        device: { type: 'string', multiple: true, default: Object.keys(BASELINE_SOCKETS) },
        suite: { type: 'string', multiple: true, default: Object.keys(SUITES) },
        rounds: { type: 'string', default: '9' },
        ms: { type: 'string', default: '400' },
      },
    });
    const options = {
      devices: values.device,
      suites: values.suite,
      rounds: Number(values.rounds),
      durationMs: Number(values.ms),
    };
    return options.rounds >= 1 && options.durationMs > 0 ? options : usage();
  } catch {
    return usage();
  }
}

async function compare(device: string, rounds: number, durationMs: number): Promise<void> {
  const socket = BASELINE_SOCKETS[device] ?? usage();
  const baseline = await Pair.start({ library: 'node:net', socket });
  const auto = await Pair.start({ library: 'shardwire', device });
  const worker = await Pair.start({ library: 'shardwire', device, progress: 'worker' });
  const pairs = [baseline, auto, worker];
  console.log(`\n${device}`);
  const results = await Results.gather(pairs, METRICS, rounds, durationMs);
  // V8 goes on collecting and compiling for a moment after a load.
  await sleep(1000);
  const idle = await Promise.all(pairs.map((pair) => pair.idleLoad(IDLE_MS)));

  printTable([
    ['', `node:net (${socket})`, device, 'ratio', "progress: 'worker'", 'ratio'],
    ...METRICS.map((metric) => [
      metric.title,
      withSpread(results.values(baseline, metric), ` ${metric.unit}`),
      ...[auto, worker].flatMap((pair) => [
        `${digits(median(results.values(pair, metric)))} ${metric.unit}`,
        withSpread(results.ratios(pair, baseline, metric), 'x'),
      ]),
    ]),
    ['idle, of a core', ...idle.flatMap((load, i) => [`${(100 * load).toFixed(2)}%`, ...(i > 0 ? [''] : [])])],
  ]);
  for (const pair of pairs) pair.stop();
}

const { devices, suites, rounds, durationMs } = readOptions();
console.log(`${availableParallelism()} cores of ${cpus()[0].model}, Linux ${release()}, Node ${process.version}`);
console.log(`Medians of ${rounds} interleaved rounds of ${durationMs} ms, with their range.`);
for (const suite of suites) {
  const inLab = LAB_SUITES[suite];
  if (inLab) await inLab(rounds, durationMs);
  else for (const device of devices) await (SUITES[suite] ?? usage())(device, rounds, durationMs);
}
