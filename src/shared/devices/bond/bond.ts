import type { DataPath } from '../device.js';
import { BondQueue } from './queue.js';

/** Bonds of that device's links, as a device of their own: so all above a shard is the same with rails and without. */
export function bondOf({ kind, explainFailure }: DataPath): DataPath {
  return {
    kind,
    explainFailure,
    offloadsBulk: true,
    maxOvertaking: 0,
    createQueue: (layout, context) => new BondQueue(layout, context),
  };
}
