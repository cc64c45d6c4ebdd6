import { protocolError } from '../../base/errors.js';
import { copyBytes } from '../../memory/block.js';
import { BOND_WINDOW_BYTES, LAST_POSITION } from '../../wire/rail.js';

const PAGE_BYTES = 64 * 1024;
const MAX_SPARE_PAGES = 64;
/** More than a sender's budget can cause. */
const MAX_GAPS = 16_384;

/** Shared by the thread's bonds, so that an idle one holds none. */
const sparePages: Uint8Array[] = [];

/**
 * Puts a bond's stripes back in order, and drops duplicates. It copies them out of the pool: if early stripes stayed
 * there, they could leave no room for the one that they wait for.
 */
export class ReorderBuffer {
  /** The next position to be read. */
  delivered = 0;
  /** All bytes before it have arrived. */
  private contiguousEnd = 0;
  /** The start and end of each run of bytes beyond `contiguousEnd`, rising. No two touch. */
  private readonly bounds: number[] = [];
  /** By position / PAGE_BYTES. */
  private readonly pages = new Map<number, Uint8Array>();

  get hasUnread(): boolean {
    return this.delivered < this.contiguousEnd;
  }

  add(position: number, source: Uint8Array, at: number, length: number): void {
    const end = position + length;
    if (end <= this.contiguousEnd) return;
    if (end > Math.min(this.delivered + BOND_WINDOW_BYTES, LAST_POSITION))
      throw protocolError('a stripe lies beyond the window');
    const start = Math.max(position, this.contiguousEnd);
    for (let next = start; next < end;) {
      const within = next % PAGE_BYTES;
      const count = Math.min(PAGE_BYTES - within, end - next);
      copyBytes(this.pageAt(next), within, source, at + (next - position), count);
      next += count;
    }
    this.record(start, end);
  }

  /** Returns how many bytes there were, up to `length`. */
  read(target: Uint8Array, at: number, length: number): number {
    const start = this.delivered;
    const end = Math.min(start + length, this.contiguousEnd);
    while (this.delivered < end) {
      const next = this.delivered;
      const within = next % PAGE_BYTES;
      const count = Math.min(PAGE_BYTES - within, end - next);
      copyBytes(target, at + (next - start), this.pageAt(next), within, count);
      this.delivered += count;
      if (within + count === PAGE_BYTES || (!this.hasUnread && this.bounds.length === 0)) this.dropPageAt(next);
    }
    return end - start;
  }

  private record(start: number, end: number): void {
    const { bounds } = this;
    let after = bounds.length;
    while (after > 0 && bounds[after - 2] > end) after -= 2;
    let first = after;
    while (first > 0 && bounds[first - 1] >= start) first -= 2;
    if (first < after) {
      start = Math.min(start, bounds[first]);
      end = Math.max(end, bounds[after - 1]);
    }
    if (start === this.contiguousEnd) {
      this.contiguousEnd = end;
      if (after > 0) bounds.splice(0, after);
    } else {
      bounds.splice(first, after - first, start, end);
      if (bounds.length > 2 * MAX_GAPS) throw protocolError(`its stripes leave more than ${MAX_GAPS} gaps`);
    }
  }

  private pageAt(position: number): Uint8Array {
    const number = Math.floor(position / PAGE_BYTES);
    let page = this.pages.get(number);
    if (!page) this.pages.set(number, (page = sparePages.pop() ?? new Uint8Array(PAGE_BYTES)));
    return page;
  }

  private dropPageAt(position: number): void {
    if (sparePages.length < MAX_SPARE_PAGES) sparePages.push(this.pageAt(position));
    this.pages.delete(Math.floor(position / PAGE_BYTES));
  }
}
