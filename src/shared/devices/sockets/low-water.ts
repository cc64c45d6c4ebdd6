import { type LinkId, MAX_LINKS } from '../../link/link.js';
import { elapsedUs } from '../../link/time.js';
import { IndexSet } from '../../memory/index-set.js';
import type { Layout } from '../../memory/layout.js';
import type { ByteSource } from './protocol.js';

/** Less than this comes in one segment anyway. */
const MIN_THRESHOLD_BYTES = 64 * 1024;
/** More would save wake-ups, but the bytes would leave the cache before they are read. */
const MAX_THRESHOLD_BYTES = 256 * 1024;
/** Bytes below the threshold are a slow link's only sign of life, so the first round after this long lowers all. */
const MAX_RAISED_US = 5000;

/**
 * Keeps a socket from waking its thread for every segment of a large fragment (SO_RCVLOWAT). Without it, tcp's 1 MiB
 * bandwidth is a ninth lower.
 */
export class LowWaterMarks {
  /** SO_RCVLOWAT by link. 0 while any byte wakes. */
  private readonly thresholds: Int32Array;
  private readonly raised: IndexSet;
  private readonly loweredUs: Int32Array;

  constructor(
    layout: Layout,
    private readonly source: ByteSource,
    private readonly sockets: Int32Array,
    /** Called if a threshold could not be lowered, so that bytes may arrive without an event. */
    private readonly onStuck: (link: LinkId, result: number) => void,
  ) {
    this.thresholds = layout.words(MAX_LINKS);
    this.raised = new IndexSet(layout, MAX_LINKS);
    this.loweredUs = layout.words(1);
  }

  /** Call it whenever the socket has been emptied, with the bytes that the partial fragment still lacks. */
  expect(link: LinkId, missingBytes: number): void {
    const threshold = missingBytes > MIN_THRESHOLD_BYTES ? Math.min(missingBytes, MAX_THRESHOLD_BYTES) : 0;
    if (threshold === this.thresholds[link]) return;
    const result = this.source.wakeAt?.(this.sockets[link], Math.max(threshold, 1)) ?? 0;
    if (result < 0) {
      if (threshold < this.thresholds[link]) this.onStuck(link, result);
      return;
    }
    this.thresholds[link] = threshold;
    if (threshold > 0) this.raised.add(link);
    else this.raised.delete(link);
  }

  /** Resets the thresholds, so that epoll reports every socket that holds data. */
  lowerIfDue(now: number): void {
    const { raised } = this;
    if (raised.size === 0 || elapsedUs(now, this.loweredUs[0]) < MAX_RAISED_US) return;
    this.loweredUs[0] = now;
    for (let position = raised.size - 1; position >= 0; position--) this.expect(raised.at(position), 0);
  }

  detach(link: LinkId): void {
    this.thresholds[link] = 0;
    this.raised.delete(link);
  }
}
