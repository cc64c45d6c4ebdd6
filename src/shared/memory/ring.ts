/*
 * A queue of fixed-size entries from one producer to one consumer.
 *
 *   published  entries written so far   the producer writes it; a cache line of its own
 *   consumed   entries read so far      the consumer writes it; a cache line of its own
 *   entries    capacity x entryWords    the producer writes those between claim and publish
 *
 * Both counters wrap. No state is kept outside them, so threads may take turns in a role under a lock.
 */
import type { Layout } from './layout.js';

export class Ring {
  readonly entries: Int32Array;
  private readonly published: Int32Array;
  private readonly consumed: Int32Array;

  /** `capacity` is a power of two. */
  constructor(
    layout: Layout,
    private readonly capacity: number,
    private readonly entryWords: number,
  ) {
    this.published = layout.words(1);
    this.consumed = layout.words(1);
    this.entries = layout.words(capacity * entryWords);
  }

  /** For the producer. */
  get hasRoom(): boolean {
    return ((this.published[0] - Atomics.load(this.consumed, 0)) | 0) < this.capacity;
  }

  /** The index in `entries` to write the next entry at. There must be room. */
  claim(): number {
    return this.indexOf(this.published[0]);
  }

  publish(): void {
    Atomics.store(this.published, 0, (this.published[0] + 1) | 0);
  }

  /** The index in `entries` of the oldest entry, or of one `ahead` of it. That must be less than `length`. */
  peek(ahead = 0): number {
    return this.indexOf(this.consumed[0] + ahead);
  }

  consume(): void {
    Atomics.store(this.consumed, 0, (this.consumed[0] + 1) | 0);
  }

  /** For the consumer: how many entries wait. */
  get length(): number {
    return (Atomics.load(this.published, 0) - this.consumed[0]) | 0;
  }

  private indexOf(position: number): number {
    return (position & (this.capacity - 1)) * this.entryWords;
  }
}
