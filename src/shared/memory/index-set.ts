import type { Layout } from './layout.js';

/** A set of small integers in shared memory, for use under a lock. Every operation takes constant time. */
export class IndexSet {
  private readonly count: Int32Array;
  private readonly members: Int32Array;
  /** One more than each index's position in `members`; 0 if it is absent. */
  private readonly places: Int32Array;
  private turn = 0;

  constructor(layout: Layout, capacity: number) {
    this.count = layout.words(1);
    this.members = layout.words(capacity);
    this.places = layout.words(capacity);
  }

  get size(): number {
    return this.count[0];
  }

  /** A walk from the last position down to 0 may delete the member that it is at, and add any. */
  at(position: number): number {
    return this.members[position];
  }

  has(index: number): boolean {
    return this.places[index] !== 0;
  }

  add(index: number): void {
    if (this.places[index] !== 0) return;
    this.members[this.count[0]] = index;
    this.places[index] = ++this.count[0];
  }

  delete(index: number): void {
    const place = this.places[index];
    if (place === 0) return;
    const moved = this.members[--this.count[0]];
    this.members[place - 1] = moved;
    this.places[moved] = place;
    this.places[index] = 0;
  }

  /** Brings another member to the last position each time, so that walks take turns in who goes first. */
  rotate(): void {
    if (this.size < 2) return;
    this.turn = (this.turn + 1) % this.size;
    const member = this.members[this.turn];
    this.delete(member);
    this.add(member);
  }
}
