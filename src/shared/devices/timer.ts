import type { Layout } from '../memory/layout.js';
import { addon, checked } from '../native/addon.js';
import { isShortage } from '../native/errno.js';

/** Sleeping and waking take about this long. */
const MIN_SLEEP_US = 20;

const enum Word {
  IsSet,
  DueUs,
}

/**
 * Wakes a shard's poller at a deadline (timerfd). Setting it is a system call, so an earlier deadline is left as it is.
 */
export class Timer {
  private readonly words: Int32Array;

  constructor(
    layout: Layout,
    private readonly fd: number,
  ) {
    this.words = layout.words(2);
  }

  /** Ensures a wake-up within `waitUs`. False if that is too soon to sleep. */
  expireWithin(waitUs: number, now: number): boolean {
    const { words } = this;
    if (waitUs < MIN_SLEEP_US) return false;
    if (waitUs === Infinity || (words[Word.IsSet] && ((words[Word.DueUs] - now) | 0) <= waitUs)) return true;
    const result = addon.setTimer(this.fd, Math.ceil(waitUs));
    // The worker's next tick runs a round, and comes here again.
    if (isShortage(result)) return true;
    checked(result, 'set a timer');
    words[Word.IsSet] = 1;
    words[Word.DueUs] = now + Math.ceil(waitUs);
    return true;
  }

  onExpired(): void {
    this.words[Word.IsSet] = 0;
  }
}
