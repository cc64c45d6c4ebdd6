import type { Layout } from '../../memory/layout.js';
import { Lists } from '../../memory/lists.js';
import { NONE, RowPool } from '../../memory/table.js';
import { type LinkId, MAX_LINKS } from '../link.js';

/** The first two fields of every range. Those of the class that uses the ranges follow. */
export const enum Bound {
  Start,
  End,
  Width,
}

/** For each link, ranges of numbers that are sorted and do not overlap. */
export class Ranges<Field extends number = Bound> extends Lists {
  readonly rows: RowPool<Field | Bound>;

  constructor(layout: Layout, capacity: number, width: number = Bound.Width) {
    super(layout, MAX_LINKS, capacity);
    this.rows = new RowPool(layout, capacity, width);
  }

  startOf(range: number): number {
    return this.rows.get(range, Bound.Start);
  }

  endOf(range: number): number {
    return this.rows.get(range, Bound.End);
  }

  /** Where the range after this one starts. */
  startAfter(range: number): number {
    const next = this.next(range);
    return next === NONE ? Infinity : this.startOf(next);
  }

  /**
   * The last range that starts at or before `value`. New values are near the back, retransmitted ones near the front.
   */
  find(link: LinkId, value: number): number {
    let range = this.last(link);
    if (range === NONE || this.startOf(range) <= value) return range;
    const first = this.first(link);
    if (value < this.startOf(first)) return NONE;
    if (value - this.endOf(first) < this.startOf(range) - value) {
      for (range = first; this.startAfter(range) <= value;) range = this.next(range);
    } else {
      while (this.startOf(range) > value) range = this.previous(range);
    }
    return range;
  }

  /** `rows` must not be full. */
  insert(link: LinkId, previous: number, start: number, end: number): number {
    const range = this.rows.take();
    this.rows.set(range, Bound.Start, start);
    this.rows.set(range, Bound.End, end);
    this.insertAfter(link, previous, range);
    return range;
  }

  /** Adds numbers, and joins the ranges that then touch. `previous` is what `find` gives for `start`. */
  cover(link: LinkId, previous: number, start: number, end: number): void {
    const joins = previous !== NONE && this.endOf(previous) >= start;
    const range = joins ? previous : this.insert(link, previous, start, end);
    if (end > this.endOf(range)) this.rows.set(range, Bound.End, end);
    while (this.startAfter(range) <= this.endOf(range)) this.absorbNext(link, range);
  }

  absorbNext(link: LinkId, range: number): void {
    const next = this.next(range);
    this.rows.set(range, Bound.End, Math.max(this.endOf(range), this.endOf(next)));
    this.delete(link, next);
  }

  delete(link: LinkId, range: number): void {
    this.remove(link, range);
    this.rows.giveBack(range);
  }

  clear(link: LinkId): void {
    while (this.first(link) !== NONE) this.delete(link, this.first(link));
  }
}
