import type { Layout } from './layout.js';
import { Lists } from './lists.js';
import { NONE } from './table.js';

export const ABSENT = -1;
const BUCKET_BITS = 12;

/** From 32-bit keys to small integers, each of which has one key at most. In shared memory, for use under a lock. */
export class IndexMap {
  /** Of indexes plus one. */
  private readonly buckets: Lists;
  private readonly keys: Int32Array;

  constructor(layout: Layout, capacity: number) {
    this.buckets = new Lists(layout, 1 << BUCKET_BITS, capacity + 1);
    this.keys = layout.words(capacity);
  }

  get(key: number): number {
    let member = this.buckets.first(bucketOf(key));
    while (member !== NONE && this.keys[member - 1] !== key) member = this.buckets.next(member);
    return member - 1;
  }

  add(key: number, index: number): void {
    this.keys[index] = key;
    this.buckets.push(bucketOf(key), index + 1);
  }

  delete(index: number): void {
    this.buckets.remove(bucketOf(this.keys[index]), index + 1);
  }
}

function bucketOf(key: number): number {
  return Math.imul(key, 0x9e3779b1) >>> (32 - BUCKET_BITS);
}
