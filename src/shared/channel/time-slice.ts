// Handlers run in slices of a few milliseconds, between which the event loop turns, however many messages wait.
import { monotonicMs, nextTurn, setImmediate } from '../base/timers.js';

const SLICE_MS = 1.5;
/** The clock costs as much as a small message, so it is read less often while readings come sooner than this. */
const CLOSE_READINGS_MS = 0.1;
const MAX_MESSAGES_PER_READING = 64;

/** Only an immediate shows that the event loop has turned. One is set after a slice's time, and is given another. */
class Slice {
  isOver = false;
  readonly waiting = new Set<Pacer>();
  private startMs = 0;
  private isWatched = false;

  check(nowMs: number): void {
    if (nowMs - this.startMs < SLICE_MS) return;
    if (this.isWatched) this.isOver = true;
    else this.watch(nowMs);
  }

  private watch(nowMs: number): void {
    this.startMs = nowMs;
    this.isWatched = true;
    setImmediate(() => this.renew());
  }

  private renew(): void {
    this.isOver = this.isWatched = false;
    this.startMs = monotonicMs();
    if (this.waiting.size > 0) this.watch(this.startMs);
    takeTurns(this.waiting);
  }
}

const slice = new Slice();

export function isSliceOver(): boolean {
  return slice.isOver;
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
export class Pacer implements Deferrable {
  private readonly deferred = new Set<Deferrable>();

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
    while (this.isBusy) await nextTurn();
  }
}
