import type { Workload } from './line.js';
import type { Entrant, Figures, Metric } from './metrics.js';
import { keep } from './record.js';
import { showProgress } from './report.js';

const WARM_UP_MS = 300;

/** Every entrant's figures for every workload, one per round. */
export class Results {
  private readonly figures = new Map<Entrant, Map<Workload, Figures[]>>();

  /** They take turns within each round, so that a noisy moment hits all alike. A first round warms up. */
  static async gather(
    entrants: readonly Entrant[],
    metrics: readonly Metric[],
    rounds: number,
    durationMs: number,
  ): Promise<Results> {
    const results = new Results();
    const workloads = [...new Set(metrics.map(({ workload }) => workload))];
    const steps = (rounds + 1) * workloads.length * entrants.length;
    let step = 0;
    for (const entrant of entrants) results.figures.set(entrant, new Map(workloads.map((workload) => [workload, []])));
    for (let round = 0; round <= rounds; round++) {
      for (const workload of workloads) {
        for (const entrant of round % 2 === 0 ? entrants : entrants.toReversed()) {
          const figures = await entrant.measure(workload, round === 0 ? Math.min(WARM_UP_MS, durationMs) : durationMs);
          if (round > 0) results.figures.get(entrant)?.get(workload)?.push(figures);
          showProgress(++step, steps);
        }
      }
    }
    for (const entrant of entrants)
      for (const metric of metrics) keep(entrant.name, metric.title, metric.unit, results.values(entrant, metric));
    return results;
  }

  values(entrant: Entrant, { workload, of }: Metric): number[] {
    return this.figures.get(entrant)?.get(workload)?.map(of) ?? [];
  }

  /** Round by round. */
  ratios(entrant: Entrant, baseline: Entrant, metric: Metric): number[] {
    const base = this.values(baseline, metric);
    return this.values(entrant, metric).map((value, round) => value / base[round]);
  }
}
