import type { Layout } from './layout.js';
import { NONE } from './table.js';

/** Doubly linked lists of small integers in shared memory, for use under a lock. A member is in one list at most. */
export class Lists {
  private readonly firsts: Int32Array;
  private readonly lasts: Int32Array;
  private readonly sizes: Int32Array;
  private readonly nexts: Int32Array;
  private readonly previouses: Int32Array;

  constructor(layout: Layout, lists: number, members: number) {
    this.firsts = layout.words(lists);
    this.lasts = layout.words(lists);
    this.sizes = layout.words(lists);
    this.nexts = layout.words(members);
    this.previouses = layout.words(members);
  }

  first(list: number): number {
    return this.firsts[list];
  }

  last(list: number): number {
    return this.lasts[list];
  }

  size(list: number): number {
    return this.sizes[list];
  }

  next(member: number): number {
    return this.nexts[member];
  }

  previous(member: number): number {
    return this.previouses[member];
  }

  push(list: number, member: number): void {
    this.insertAfter(list, this.lasts[list], member);
  }

  /** After NONE is at the front. */
  insertAfter(list: number, previous: number, member: number): void {
    const next = previous === NONE ? this.firsts[list] : this.nexts[previous];
    this.join(list, previous, member);
    this.join(list, member, next);
    this.sizes[list]++;
  }

  remove(list: number, member: number): void {
    this.join(list, this.previouses[member], this.nexts[member]);
    this.sizes[list]--;
  }

  /** Removes and returns the first member, or NONE. */
  shift(list: number): number {
    const member = this.firsts[list];
    if (member !== NONE) this.remove(list, member);
    return member;
  }

  private join(list: number, earlier: number, later: number): void {
    if (earlier === NONE) this.firsts[list] = later;
    else this.nexts[earlier] = later;
    if (later === NONE) this.lasts[list] = earlier;
    else this.previouses[later] = earlier;
  }
}
