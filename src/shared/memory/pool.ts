/*
 * The fragments of one engine.
 *
 *   states  a word per fragment: owner << 16 | references   any thread, atomically
 *   hints   per shelf, where a free fragment probably is    any thread; a wrong one costs only time
 *   data    the fragments, shelf by shelf                   whoever holds a reference
 *
 * A fragment is free when it has no references. There is no free list, so taking and freeing are one atomic step
 * each, and a thread that dies between two steps leaves nothing half done. The search prefers low numbers, which
 * keeps the pages in use few and warm.
 */
import { addon } from '../native/addon.js';
import { Block } from './block.js';
import { CACHE_LINE_WORDS, Layout } from './layout.js';

export type FragmentId = number;
/** No fragment has this number, so zeroed memory refers to none. */
export const NO_FRAGMENT = 0;

/** No use can take another's fragments. */
export const enum Reserve {
  Transmit,
  Receive,
  Control,
}

/** A power of two plus room for headers, so that a message of a round size fits the fragment of that size. */
export const SMALL_FRAGMENT_BYTES = 2 * 1024 + 128;
export const MEDIUM_FRAGMENT_BYTES = 64 * 1024 + 128;
export const LARGE_FRAGMENT_BYTES = 1024 * 1024 + 128;

const DATA_SHELVES = [
  { fragmentBytes: SMALL_FRAGMENT_BYTES, count: 12_288, perBlock: 512 },
  { fragmentBytes: MEDIUM_FRAGMENT_BYTES, count: 1024, perBlock: 16 },
  { fragmentBytes: LARGE_FRAGMENT_BYTES, count: 64, perBlock: 1 },
];
const CONTROL_SHELVES = [{ fragmentBytes: 64, count: 8192, perBlock: 8192 }];

/** The fragments of one size in one reserve. */
interface Shelf {
  readonly fragmentBytes: number;
  readonly count: number;
  /** Application threads see a shelf in blocks, since cloning a view copies all of its buffer. */
  readonly perBlock: number;
  readonly first: FragmentId;
  readonly offset: number;
  readonly hint: number;
}

function planShelves(): { reserves: Shelf[][]; shelfOf: Shelf[]; dataBytes: number } {
  const shelfOf = new Array<Shelf>(NO_FRAGMENT + 1);
  let dataBytes = 0;
  let hint = 0;
  const reserves = [DATA_SHELVES, DATA_SHELVES, CONTROL_SHELVES].map((sizes) =>
    sizes.map(({ fragmentBytes, count, perBlock }) => {
      const shelf = { fragmentBytes, count, perBlock, first: shelfOf.length, offset: dataBytes, hint };
      for (let i = 0; i < count; i++) shelfOf.push(shelf);
      dataBytes += count * fragmentBytes;
      hint += CACHE_LINE_WORDS;
      return shelf;
    }),
  );
  return { reserves, shelfOf, dataBytes };
}

const { reserves, shelfOf, dataBytes } = planShelves();
export const FRAGMENT_ID_LIMIT = shelfOf.length;

/** Small fragments that new connections leave to those that are open. */
const LAST_RESORT_COUNT = 2048;

const OWNER_SHIFT = 16;
const REFERENCES = (1 << OWNER_SHIFT) - 1;

export class FragmentPool {
  readonly bytes: Uint8Array;
  readonly halves: Uint16Array;
  readonly words: Int32Array;
  private readonly states: Int32Array;
  private readonly hints: Int32Array;
  private readonly blocks = new Map<FragmentId, Block>();

  static createBuffer(): SharedArrayBuffer {
    return Layout.allocate((layout) => new FragmentPool(layout));
  }

  constructor(layout: Layout) {
    this.states = layout.words(FRAGMENT_ID_LIMIT);
    this.hints = layout.words(reserves.flat().length * CACHE_LINE_WORDS);
    this.words = layout.words(dataBytes / 4);
    this.halves = new Uint16Array(this.words.buffer, this.words.byteOffset, 2 * this.words.length);
    this.bytes = new Uint8Array(this.words.buffer, this.words.byteOffset, this.words.byteLength);
  }

  /**
   * A fragment with one reference: the smallest that holds `wantedBytes`, or, when those are taken, a smaller one.
   * A `modest` caller leaves half of each shelf to others.
   */
  allocate(reserve: Reserve, wantedBytes: number, owner: number, modest = false): FragmentId {
    const shelves = reserves[reserve];
    let size = 0;
    while (size < shelves.length - 1 && shelves[size].fragmentBytes < wantedBytes) size++;
    let fragment = NO_FRAGMENT;
    for (; size >= 0 && fragment === NO_FRAGMENT; size--) {
      const shelf = shelves[size];
      fragment = this.take(shelf, modest ? shelf.count >> 1 : shelf.count, owner);
    }
    return fragment;
  }

  /** Only for a caller that holds a reference already. */
  retain(fragment: FragmentId): void {
    Atomics.add(this.states, fragment, 1);
  }

  /** Drops one reference. True for the one caller that dropped the last, and thereby freed the fragment. */
  release(fragment: FragmentId): boolean {
    if ((Atomics.sub(this.states, fragment, 1) & REFERENCES) !== 1) return false;
    const { hint, first } = shelfOf[fragment];
    if (fragment - first < this.hints[hint]) this.hints[hint] = fragment - first;
    return true;
  }

  /** Frees all fragments of an owner that no thread works for any more. */
  reclaim(owner: number): void {
    for (let fragment = 0; fragment < FRAGMENT_ID_LIMIT; fragment++) {
      const state = Atomics.load(this.states, fragment);
      if (state >> OWNER_SHIFT === owner) Atomics.compareExchange(this.states, fragment, state, 0);
    }
  }

  /** Whether stalled links hold so many that a new one should be refused. */
  get isNearlyExhausted(): boolean {
    const [{ first, count }] = reserves[Reserve.Transmit];
    return this.states.subarray(first, first + count - LAST_RESORT_COUNT).every((state) => state & REFERENCES);
  }

  countInUse(): number {
    return this.states.reduce((count, state) => (state & REFERENCES ? count + 1 : count), 0);
  }

  /** Gives the pages back to the system. No thread may hold or take a fragment meanwhile. */
  trim(): void {
    addon.discard(this.bytes, false);
  }

  capacityOf(fragment: FragmentId): number {
    return shelfOf[fragment].fragmentBytes;
  }

  /** Where the fragment starts in `bytes`. */
  offsetOf(fragment: FragmentId): number {
    const { offset, first, fragmentBytes } = shelfOf[fragment];
    return offset + (fragment - first) * fragmentBytes;
  }

  blockOf(fragment: FragmentId): Block {
    const { first, perBlock, fragmentBytes } = shelfOf[fragment];
    const leader = fragment - ((fragment - first) % perBlock);
    let block = this.blocks.get(leader);
    // An empty one has been detached by a handler.
    if (!block || block.bytes.length === 0) {
      block = new Block(addon.alias(this.bytes, this.offsetOf(leader), perBlock * fragmentBytes));
      this.blocks.set(leader, block);
    }
    return block;
  }

  /** Where the fragment starts in its block. */
  offsetInBlock(fragment: FragmentId): number {
    const { first, perBlock, fragmentBytes } = shelfOf[fragment];
    return ((fragment - first) % perBlock) * fragmentBytes;
  }

  private take({ first, hint }: Shelf, count: number, owner: number): FragmentId {
    const { states, hints } = this;
    let index = hints[hint];
    for (let tried = 0; tried < count; tried++, index++) {
      if (index >= count) index = 0;
      const state = states[first + index];
      if ((state & REFERENCES) !== 0) continue;
      if (Atomics.compareExchange(states, first + index, state, (owner << OWNER_SHIFT) | 1) !== state) continue;
      hints[hint] = index + 1;
      return first + index;
    }
    return NO_FRAGMENT;
  }
}
