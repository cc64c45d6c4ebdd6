import { clearInterval, setInterval } from '../../shared/base/timers.js';

/** A member's `left` frame may have been lost with its socket, and then arrives through its other neighbours. */
const GRACE_MS = 250;
/** The grace period is counted in ticks, so that time in which this event loop was blocked does not count. */
const TICK_MS = 50;

/** Tracks members suspected of failure, and confirms each after a grace period unless the suspicion is cleared. */
export class FailureDetector {
  private readonly timers = new Map<number, NodeJS.Timeout>();
  private isStopped = false;

  constructor(private readonly onConfirmed: (member: number, reason: string) => void) {}

  raise(member: number, reason: string): void {
    if (this.isStopped || this.timers.has(member)) return;
    let remainingMs = GRACE_MS;
    const tick = (): void => {
      remainingMs -= TICK_MS;
      if (remainingMs > 0) return;
      this.clear(member);
      this.onConfirmed(member, reason);
    };
    this.timers.set(member, setInterval(tick, TICK_MS));
  }

  has(member: number): boolean {
    return this.timers.has(member);
  }

  clear(member: number): void {
    clearInterval(this.timers.get(member));
    this.timers.delete(member);
  }

  stop(): void {
    this.isStopped = true;
    for (const member of this.timers.keys()) this.clear(member);
  }
}
