// `npm start`: shardwire with its default options, beside node:net.
import { Pair } from './pair.js';
import { BANDWIDTH, digits, median, printTable, RATE, Results, ROUND_TRIP } from './report.js';

const ROUNDS = 3;
const DURATION_MS = 300;

const ours = await Pair.start({ library: 'shardwire' });
const socket = ours.medium === 'shm' ? 'unix' : 'tcp';
const baseline = await Pair.start({ library: 'node:net', socket });
console.log(`Two processes are connected. Device chosen: ${ours.medium}. Moving checked data...`);

const metrics = [RATE, BANDWIDTH, ROUND_TRIP];
const results = await Results.gather([ours, baseline], metrics, ROUNDS, DURATION_MS);
printTable([
  ['', `shardwire (${ours.medium})`, `hand-tuned node:net (${socket})`, 'ratio'],
  ...metrics.map((metric) => [
    metric.title,
    ...[ours, baseline].map((pair) => `${digits(median(results.values(pair, metric)))} ${metric.unit}`),
    `${digits(median(results.ratios(ours, baseline, metric)))}x`,
  ]),
]);
ours.stop();
baseline.stop();
