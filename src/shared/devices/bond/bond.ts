import type { DataPath } from '../device.js';
import { BondQueue } from './queue.js';

/** Presents bonds of a device's links as a device, so that the layers above a shard need not know about rails. */
export function bondOf({ kind, explainFailure }: DataPath): DataPath {
  return {
    kind,
    explainFailure,
    offloadsBulk: true,
    maxOvertaking: 0,
    createQueue: (layout, context) => new BondQueue(layout, context),
  };
}
