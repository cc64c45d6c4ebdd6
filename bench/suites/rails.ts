// Two rails between network namespaces, on cables shaped with tbf: what they add up to, and how long a cut pauses them.
import { setTimeout as sleep } from 'node:timers/promises';
import { Hosts, SERVER_ADDRESS } from '../namespaces.js';
import { Pair } from '../pair.js';
import { BANDWIDTH, type Metric, ROUND_TRIP } from '../metrics.js';
import { beginSection, keep } from '../record.js';
import { digits, median, printTable, withSpread } from '../report.js';
import { Results } from '../results.js';

const FAST_MBIT = 1000;
const SECOND_CABLE_MBIT = [1000, 250, 100];
const SHAPED: Metric = {
  ...BANDWIDTH,
  workload: { ...BANDWIDTH.workload, batch: 64 },
  unit: 'Mbit/s',
  of: (figures) => 8000 * BANDWIDTH.of(figures),
};
/** Messages short enough to time a pause with. */
const STEADY = { messageBytes: 64 * 1024, batch: 4096 };
const CUT_MS = 500;
/** TCP has backed off meanwhile. */
const RECOVERY_MS = 1500;

export async function compareRails(rounds: number, durationMs: number): Promise<void> {
  using hosts = new Hosts();
  hosts.run('lay', 1);
  hosts.run('shape', 0, `${FAST_MBIT}mbit`);
  for (const device of ['tcp', 'udp']) await compare(hosts, device, rounds, durationMs);
}

async function compare(hosts: Hosts, device: string, rounds: number, durationMs: number): Promise<void> {
  const start = (rails: number): Promise<Pair> =>
    Pair.start({ library: 'shardwire', device, rails, host: SERVER_ADDRESS }, hosts);
  const [one, two] = [await start(1), await start(2)];
  beginSection(`${device} rails between namespaces, the first of ${FAST_MBIT} Mbit/s`);
  const rows = [['', 'one rail', 'two rails', 'ratio', 'of their sum']];
  const addRow = async (title: string, metric: Metric, sum?: number): Promise<void> => {
    const results = await Results.gather([one, two], [{ ...metric, title }], rounds, durationMs);
    const figures = [one, two].map((pair) => `${digits(median(results.values(pair, metric)))} ${metric.unit}`);
    const ratios = results.ratios(two, one, metric);
    const shares =
      sum === undefined
        ? []
        : [
            withSpread(
              ratios.map((ratio) => ratio / sum),
              'x',
            ),
          ];
    rows.push([title, ...figures, withSpread(ratios, 'x'), ...shares]);
  };
  for (const mbit of SECOND_CABLE_MBIT.toReversed()) {
    hosts.run('shape', 1, `${mbit}mbit`);
    await addRow(`second of ${mbit} Mbit/s`, SHAPED, 1 + mbit / FAST_MBIT);
  }
  await addRow(ROUND_TRIP.title, ROUND_TRIP);
  for (const how of ['down', 'silent']) {
    const pauses = [];
    for (let round = 0; round < rounds; round++) pauses.push(await timeCut(hosts, two, round % 2, how));
    keep(two.name, `pause at a cut, ${how}`, 'ms', pauses);
    rows.push([`pause at a cut, ${how}`, '', withSpread(pauses, ' ms')]);
  }
  printTable(rows);
  for (const pair of [one, two]) pair.stop();
}

async function timeCut(hosts: Hosts, pair: Pair, cable: number, how: string): Promise<number> {
  const sending = pair.measure(STEADY, 2 * CUT_MS);
  await sleep(CUT_MS / 2);
  const pause = pair.server.call('maxPause', CUT_MS);
  hosts.run('cut', cable, how);
  const pauseMs = await pause;
  hosts.run('mend', cable);
  await Promise.all([sending, sleep(RECOVERY_MS)]);
  return pauseMs;
}
