// `npm start`: shardwire with its default options, beside node:net.
import { BANDWIDTH, RATE, ROUND_TRIP } from './metrics.js';
import { Pair } from './pair.js';
import { digits, median, printTable } from './report.js';
import { Results } from './results.js';

const ROUNDS = 3;
const DURATION_MS = 300;

const ours = await Pair.start({ library: 'shardwire' });
const baseline = await Pair.start({ library: 'tuned node:net', host: ours.medium === 'shm' ? undefined : '127.0.0.1' });
console.log(`Two processes are connected. Device chosen: ${ours.medium}. Moving checked data...`);

const metrics = [RATE, BANDWIDTH, ROUND_TRIP];
const results = await Results.gather([ours, baseline], metrics, ROUNDS, DURATION_MS);
printTable([
  ['', `shardwire (${ours.medium})`, `hand-tuned node:net (${baseline.medium})`, 'ratio'],
  ...metrics.map((metric) => [
    metric.title,
    ...[ours, baseline].map((pair) => `${digits(median(results.values(pair, metric)))} ${metric.unit}`),
    `${digits(median(results.ratios(ours, baseline, metric)))}x`,
  ]),
]);
ours.stop();
baseline.stop();
