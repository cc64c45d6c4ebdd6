import type { Timeouts } from '../link/heartbeat.js';
import { type LinkId, MAX_LINKS } from '../link/link.js';
import { IndexSet } from '../memory/index-set.js';
import type { Layout } from '../memory/layout.js';
import { addon } from '../native/addon.js';
import { isShortage } from '../native/errno.js';

const MIN_DELAY_US = 500;
const MAX_DELAY_US = 50_000;
const MAX_TOTAL_US = 60_000_000;

/**
 * Exponential backoff for links whose system call failed with ENOBUFS or ENOMEM, since no event signals the end of such
 * a shortage. A link gives up after half of the shorter `peerTimeoutMs`, so it knows the cause before its peer hangs
 * up.
 */
export class Backoff {
  private readonly waiting: IndexSet;
  private readonly dueUs: Int32Array;
  /** The sum of the delays since the link's last success. Time in which the process did not run does not count. */
  private readonly totalUs: Int32Array;
  private readonly limitUs: Int32Array;
  private readonly results: Int32Array;

  constructor(
    layout: Layout,
    private readonly retry: (link: LinkId) => void,
  ) {
    this.waiting = new IndexSet(layout, MAX_LINKS);
    this.dueUs = layout.words(MAX_LINKS);
    this.totalUs = layout.words(MAX_LINKS);
    this.limitUs = layout.words(MAX_LINKS);
    this.results = layout.words(MAX_LINKS);
  }

  attach(link: LinkId, { ownMs, peerMs }: Timeouts): void {
    this.limitUs[link] = Math.min(500 * Math.min(ownMs, peerMs), MAX_TOTAL_US);
  }

  isWaiting(link: LinkId): boolean {
    return this.waiting.has(link);
  }

  /** The shortage that the link has met since its last success, as -errno, or 0. */
  errorOf(link: LinkId): number {
    return this.totalUs[link] > 0 ? this.results[link] : 0;
  }

  /**
   * Schedules a retry of a call that returned -errno. False if the link must fail: it is no shortage, or lasted too
   * long.
   */
  defer(link: LinkId, result: number): boolean {
    if (!isShortage(result)) return false;
    if (this.waiting.has(link)) return true;
    if (this.totalUs[link] >= this.limitUs[link]) return false;
    const delayUs = Math.min(Math.max(this.totalUs[link], MIN_DELAY_US), MAX_DELAY_US);
    this.results[link] = result;
    this.totalUs[link] += delayUs;
    this.dueUs[link] = addon.nowUs() + delayUs;
    this.waiting.add(link);
    return true;
  }

  /** After a success, and for a link that is detached. */
  reset(link: LinkId): void {
    if (this.totalUs[link] === 0) return;
    this.totalUs[link] = 0;
    this.waiting.delete(link);
  }

  retryDue(now: number): void {
    const { waiting } = this;
    for (let position = waiting.size - 1; position >= 0; position--) {
      const link = waiting.at(position);
      if (((this.dueUs[link] - now) | 0) > 0) continue;
      waiting.delete(link);
      this.retry(link);
    }
  }

  /** How long until `retryDue` has something to do. */
  idleUs(now: number): number {
    let idleUs = Infinity;
    for (let position = this.waiting.size - 1; position >= 0; position--)
      idleUs = Math.min(idleUs, (this.dueUs[this.waiting.at(position)] - now) | 0);
    return idleUs;
  }
}
