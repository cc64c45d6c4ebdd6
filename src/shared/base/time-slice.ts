// Handlers run in slices of a few milliseconds, between which the event loop turns, however many messages wait.
import { monotonicMs, nextTurn, setImmediate } from './timers.js';

const SLICE_MS = 2;
/** The clock costs as much as a small message, so it is read less often while readings come sooner than this. */
const CLOSE_READINGS_MS = 0.1;
const MAX_MESSAGES_PER_READING = 32;
const NOT_STARTED = -1;

class Slice {
  isOver = false;
  readonly waiting = new Set<DeferredDeliveries>();
  /** How many fragments a slice has ended in the middle of. */
  unfinishedCount = 0;
  /** Taken at the first reading of the clock. */
  private startMs = NOT_STARTED;
  private isRenewing = false;

  begin(): void {
    this.isOver = false;
    this.startMs = NOT_STARTED;
  }

  check(nowMs: number): void {
    if (this.startMs === NOT_STARTED) this.startMs = nowMs;
    if (nowMs - this.startMs < SLICE_MS) return;
    this.isOver = true;
    if (!this.isRenewing) setImmediate(() => this.renew());
    this.isRenewing = true;
  }

  private renew(): void {
    this.isRenewing = false;
    this.begin();
    takeTurns(this.waiting);
  }
}

const slice = new Slice();

/** For what has just arrived, which gets its own time beside the backlogs. The caller returns to the event loop soon. */
export function beginSlice(): void {
  slice.begin();
}

export function isSliceOver(): boolean {
  return slice.isOver;
}

/** Nothing overtakes the rest of a fragment, so a slice changes no order, and a slow handler holds its sender back. */
export function mayReadInbox(): boolean {
  return slice.unfinishedCount === 0;
}

export function countUnfinished(change: 1 | -1): void {
  slice.unfinishedCount += change;
}

export interface Deferrable {
  catchUp(): void;
}

function takeTurns(waiting: Set<Deferrable>): void {
  for (const each of waiting) {
    if (slice.isOver) return;
    waiting.delete(each);
    each.catchUp();
  }
}

/** Keeps the time for one handler. */
export class SliceClock {
  private countdown = 1;
  private stride = 1;
  private lastMs = 0;

  /** Call it after each message. True if that has used up the slice. */
  tick(): boolean {
    return --this.countdown === 0 && this.read();
  }

  private read(): boolean {
    const nowMs = monotonicMs();
    const isQuick = nowMs - this.lastMs < CLOSE_READINGS_MS;
    this.countdown = this.stride = isQuick ? Math.min(2 * this.stride, MAX_MESSAGES_PER_READING) : 1;
    this.lastMs = nowMs;
    slice.check(nowMs);
    return slice.isOver;
  }
}

/** One connection's deliveries that wait for the next slice. */
export class DeferredDeliveries implements Deferrable {
  private readonly deferred = new Set<Deferrable>();
  private isAwaited = true;

  get isBusy(): boolean {
    return this.deferred.size > 0;
  }

  /** Only for when the slice is over. */
  defer(delivery: Deferrable): void {
    this.deferred.add(delivery);
    slice.waiting.add(this);
  }

  catchUp(): void {
    takeTurns(this.deferred);
    if (this.isBusy) slice.waiting.add(this);
  }

  /** Looks between turns of the event loop: an iterator that has been served asks again from a promise. */
  async idle(): Promise<void> {
    while (this.isBusy && this.isAwaited) await nextTurn();
  }

  /** Deliveries go on, but `idle` does not wait for them. */
  stopWaiting(): void {
    this.isAwaited = false;
  }
}
