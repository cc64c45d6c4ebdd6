// Every library on every metric: within a host, and between two namespaces.
import type { Contender } from '../contenders/contender.js';
import * as m from '../metrics.js';
import { beginSection } from '../record.js';
import { printTable, withSpread } from '../report.js';
import { iperf, plainCopy, ucx } from '../tools.js';
import { cellOf, gather, Testbed } from './testbed.js';

const HEADLINES = [m.RATE, m.BANDWIDTH, m.ROUND_TRIP, m.IDLE_ROUND_TRIP];
const TABLES = [
  [m.RATE, m.BANDWIDTH, m.CPU, m.TOTAL_CPU, m.MEMORY],
  [m.ROUND_TRIP, m.ROUND_TRIP_P99, m.ROUND_TRIP_P999],
  [m.IDLE_ROUND_TRIP, m.IDLE_ROUND_TRIP_P99, m.BULK_ROUND_TRIP, m.BULK_ROUND_TRIP_P99],
];

export async function compareWithPeers(device: string): Promise<void> {
  using testbed = new Testbed(device);
  const { host, placement } = testbed;
  const contenders: Contender[] = [
    { library: 'tuned node:net' },
    { library: 'shardwire', device },
    { library: 'shardwire', device, receiver: 'onMessage' },
    { library: 'ordinary node:net' },
    { library: 'zeromq' },
    { library: 'ws' },
    { library: 'grpc-js' },
    { library: host ? 'udx-native' : 'child_process' },
  ];
  const tools = host
    ? [...ucx('tcp', host, placement), ...iperf(host, placement)]
    : [...ucx('sm', '127.0.0.1', placement), plainCopy];
  beginSection(`${device} beside its peers, ${testbed.title}`);
  const subjects = await testbed.start(contenders, tools);
  const [results, metrics] = await gather(subjects, TABLES.flat());

  for (const table of TABLES) {
    const columns = table.filter((metric) => metrics.includes(metric));
    const rows = subjects.map((subject) => [
      subject.name,
      ...columns.map((metric) => cellOf(results.values(subject, metric), metric.unit)),
    ]);
    if (columns.length > 0)
      printTable([['', ...columns.map(({ title }) => title)], ...rows.filter((row) => row.slice(1).some(Boolean))]);
  }

  const headlines = HEADLINES.filter((metric) => metrics.includes(metric));
  const ratios = [
    [`shardwire ${device}`, 'tuned node:net'],
    [`shardwire ${device} onMessage`, 'ordinary node:net'],
    [`shardwire ${device}`, 'UCX'],
  ].flatMap((names) => {
    const [ours, theirs] = names.map((wanted) => subjects.find(({ name }) => name === wanted));
    if (!ours || !theirs) return [];
    return [[names.join(' to '), ...headlines.map((metric) => withSpread(results.ratios(ours, theirs, metric), 'x'))]];
  });
  printTable([['', ...headlines.map(({ title }) => title)], ...ratios]);
}
