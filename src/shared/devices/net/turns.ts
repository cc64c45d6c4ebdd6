// All net links of a thread share one time slice in each turn of its event loop.
import { beginSlice, isSliceOver, mayReadInbox } from '../../base/time-slice.js';
import { setImmediate } from '../../base/timers.js';

/** In the order in which they found the slice over. */
const waiting = new Set<() => void>();
let hasSlice = false;

export function mayDeliver(): boolean {
  if (!hasSlice) {
    hasSlice = true;
    beginSlice();
    setImmediate(beginTurn);
  }
  return mayReadInbox() && !isSliceOver();
}

/** Only after `mayDeliver`, which sees to the next turn. */
export function deliverLater(deliver: () => void): void {
  waiting.add(deliver);
}

function beginTurn(): void {
  hasSlice = false;
  for (const deliver of waiting) {
    if (!mayDeliver()) return;
    waiting.delete(deliver);
    deliver();
  }
}
