import type { Workload } from './flow.js';
import type { Subject, Figures, Metric } from './metrics.js';
import { keep } from './record.js';
import { showProgress } from './report.js';

const WARM_UP_MS = 300;

/** Every subject's figures for every workload, one per round. */
export class Results {
  private readonly figures = new Map<Subject, Map<Workload, Figures[]>>();

  /** They take turns within each round, so that a noisy moment hits all alike. A first round warms up. */
  static async gather(
    subjects: readonly Subject[],
    metrics: readonly Metric[],
    rounds: number,
    durationMs: number,
  ): Promise<Results> {
    const results = new Results();
    const workloads = [...new Set(metrics.map(({ workload }) => workload))];
    const steps = (rounds + 1) * workloads.length * subjects.length;
    let step = 0;
    for (const subject of subjects) results.figures.set(subject, new Map(workloads.map((workload) => [workload, []])));
    for (let round = 0; round <= rounds; round++) {
      for (const workload of workloads) {
        for (const subject of round % 2 === 0 ? subjects : subjects.toReversed()) {
          const figures = await subject.measure(workload, round === 0 ? Math.min(WARM_UP_MS, durationMs) : durationMs);
          if (round > 0) results.figures.get(subject)?.get(workload)?.push(figures);
          showProgress(++step, steps);
        }
      }
    }
    for (const subject of subjects)
      for (const metric of metrics) keep(subject.name, metric.title, metric.unit, results.values(subject, metric));
    return results;
  }

  values(subject: Subject, { workload, of }: Metric): number[] {
    return this.figures.get(subject)?.get(workload)?.map(of) ?? [];
  }

  /** Round by round. */
  ratios(subject: Subject, baseline: Subject, metric: Metric): number[] {
    const base = this.values(baseline, metric);
    return this.values(subject, metric).map((value, round) => value / base[round]);
  }
}
