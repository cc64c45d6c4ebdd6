import { elapsedUs } from '../link/time.js';
import { addon } from '../native/addon.js';

const MAX_YIELD_AFTER_US = 40;
/** A yield that takes between these has let a peer answer on this core. A longer one has met other work. */
const MIN_ANSWER_US = 5;
const MAX_ANSWER_US = 100;
/** A yield that takes this long has given a time slice to a thread that never sleeps, and so would the next. */
const TIME_SLICE_US = 1000;
const MAX_PAUSE_US = 64_000;

/** Decides when a spinning thread offers its core to others, from how long its last offers took. */
export class IdleStrategy {
  /** Polling is then in vain until this thread has left the core. */
  private sharesCoreWithPeer = false;
  /** How long to spin before a yield. It grows while nobody takes the core, as a message would wait for the call. */
  private yieldAfterUs = 0;
  /**
   * There is no yield for this long after one that cost a time slice. It grows while they keep doing so. Without
   * it, the 64 B round trip beside busy processes is a time slice: 4 ms in place of 3 µs over shm.
   */
  private pauseUs = 0;
  private pausedAtUs = 0;

  letPeerAnswer(): void {
    if (this.sharesCoreWithPeer && !this.isPaused(addon.nowUs())) this.yieldCore();
  }

  /** In a pause only sleep frees the core. After a long spin, others would take this for a thread that never sleeps. */
  forbidsSpinning(now: number, idleUs: number): boolean {
    return (this.sharesCoreWithPeer || idleUs >= MAX_ANSWER_US) && this.isPaused(now);
  }

  isDue(now: number, spinningSinceUs: number): boolean {
    return elapsedUs(now, spinningSinceUs) >= this.yieldAfterUs && !this.isPaused(now);
  }

  /** Returns the time afterwards. */
  yieldCore(): number {
    const start = addon.nowUs();
    addon.yieldCore();
    const end = addon.nowUs();
    const tookUs = elapsedUs(end, start);
    this.yieldAfterUs = tookUs > MIN_ANSWER_US ? 0 : Math.min(2 * this.yieldAfterUs + 1, MAX_YIELD_AFTER_US);
    if (tookUs < TIME_SLICE_US) {
      this.sharesCoreWithPeer = tookUs > MIN_ANSWER_US && tookUs < MAX_ANSWER_US;
    } else {
      const isAgain = elapsedUs(start, this.pausedAtUs) < 2 * this.pauseUs;
      this.pauseUs = Math.min(isAgain ? 2 * this.pauseUs : tookUs, MAX_PAUSE_US);
      this.pausedAtUs = end;
    }
    return end;
  }

  beforeSleep(): void {
    // The peer may have been waiting for this core, and a wait longer than the spin would never find out.
    this.yieldAfterUs = 0;
  }

  private isPaused(now: number): boolean {
    const sinceUs = elapsedUs(now, this.pausedAtUs);
    // Or it would return when the clock wraps.
    if (sinceUs >= 2 * this.pauseUs) this.pauseUs = 0;
    return sinceUs < this.pauseUs;
  }
}
