import type { Layout } from '../memory/layout.js';
import { addon, checked } from '../native/addon.js';
import { isShortage } from '../native/errno.js';

/** Sleeping and waking take about this long. */
const MIN_SLEEP_US = 20;

const enum Word {
  IsSet,
  DueUs,
}

/** Makes a shard's poller readable at a time. Setting it is a system call, so it is left to ring too early. */
export class Timer {
  private readonly words: Int32Array;

  constructor(
    layout: Layout,
    private readonly fd: number,
  ) {
    this.words = layout.words(2);
  }

  /** False if that is too soon to sleep. */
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
