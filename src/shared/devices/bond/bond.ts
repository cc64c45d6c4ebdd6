import type { DataHalf } from '../device.js';
import { BondQueue } from './queue.js';

/** Bonds of that device's links, as a device of their own: so all above a shard is the same with rails and without. */
export function bondOf({ kind, explainLoss }: DataHalf): DataHalf {
  return {
    kind,
    explainLoss,
    offloadsBulk: true,
    mostOvertaking: 0,
    createQueue: (layout, context) => new BondQueue(layout, context),
  };
}
