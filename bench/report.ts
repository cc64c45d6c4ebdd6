import { type Figures, LARGE_MESSAGES, type Pair, ROUND_TRIPS, SMALL_MESSAGES } from './pair.js';
import type { Workload } from './side.js';

export interface Metric {
  readonly title: string;
  readonly workload: Workload;
  readonly unit: string;
  readonly of: (figures: Figures) => number;
}

export const RATE: Metric = {
  title: '64 B messages',
  workload: SMALL_MESSAGES,
  unit: 'M/s',
  of: (f) => f.messagesPerSecond / 1e6,
};
export const BANDWIDTH: Metric = {
  title: '1 MiB bandwidth',
  workload: LARGE_MESSAGES,
  unit: 'GB/s',
  of: (f) => f.bytesPerSecond / 1e9,
};
export const ROUND_TRIP: Metric = {
  title: '64 B round trip, p50',
  workload: ROUND_TRIPS,
  unit: 'µs',
  of: (f) => f.medianUs,
};
export const CPU: Metric = {
  title: '1 MiB application CPU',
  workload: LARGE_MESSAGES,
  unit: 'ns/B',
  of: (f) => f.cpuNsPerByte,
};

const WARM_UP_MS = 200;
const BAR_CELLS = 30;

/** Every pair's figures for every workload, one per round. */
export class Results {
  private readonly figures = new Map<Pair, Map<Workload, Figures[]>>();

  /** The pairs take turns within each round, so that a noisy moment hits all alike. A first round warms up. */
  static async gather(
    pairs: readonly Pair[],
    metrics: readonly Metric[],
    rounds: number,
    durationMs: number,
  ): Promise<Results> {
    const results = new Results();
    const workloads = [...new Set(metrics.map(({ workload }) => workload))];
    const steps = (rounds + 1) * workloads.length * pairs.length;
    let step = 0;
    for (const pair of pairs) results.figures.set(pair, new Map(workloads.map((workload) => [workload, []])));
    for (let round = 0; round <= rounds; round++) {
      for (const workload of workloads) {
        for (const pair of round % 2 === 0 ? pairs : pairs.toReversed()) {
          const figures = await pair.measure(workload, round === 0 ? WARM_UP_MS : durationMs);
          if (round > 0) results.figures.get(pair)?.get(workload)?.push(figures);
          showProgress(++step, steps);
        }
      }
    }
    return results;
  }

  values(pair: Pair, { workload, of }: Metric): number[] {
    return this.figures.get(pair)?.get(workload)?.map(of) ?? [];
  }

  /** Round by round. */
  ratios(pair: Pair, baseline: Pair, metric: Metric): number[] {
    const base = this.values(baseline, metric);
    return this.values(pair, metric).map((value, round) => value / base[round]);
  }
}

/** Redraws one line on a terminal. Elsewhere it prints a line for each quarter. */
function showProgress(step: number, steps: number): void {
  const cells = Math.round((BAR_CELLS * step) / steps);
  const bar = `[${'#'.repeat(cells).padEnd(BAR_CELLS, '.')}] ${Math.round((100 * step) / steps)}%`;
  const quarter = (at: number): number => Math.floor((4 * at) / steps);
  if (process.stdout.isTTY) process.stdout.write(`\r${bar}${step === steps ? '\n' : ''}`);
  else if (quarter(step) > quarter(step - 1)) console.log(bar);
}

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

export function digits(value: number): string {
  return value >= 100 ? value.toFixed(0) : value.toPrecision(value < 1 ? 2 : 3);
}

export function withSpread(values: readonly number[], unit: string): string {
  return `${digits(median(values))}${unit} (${digits(Math.min(...values))}-${digits(Math.max(...values))})`;
}

export function printTable(rows: readonly (readonly string[])[]): void {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => (row.at(column) ?? '').length)));
  console.log();
  for (const row of rows)
    console.log(
      row
        .map((cell, column) => cell.padEnd(widths[column]))
        .join('   ')
        .trimEnd(),
    );
}
