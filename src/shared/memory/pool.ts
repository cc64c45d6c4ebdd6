/*
 * The mbufs of one engine.
 *
 *   states  a word per mbuf: owner << 16 | references   any thread, atomically
 *   hints   per size class, where a free mbuf probably is    any thread; a wrong one costs only time
 *           and whether its lower half is all in use       set before a last search, cleared after a release
 *   attached  for an indirect mbuf, the one with its payload   whoever holds a reference
 *   data    the mbufs, class by class                   whoever holds a reference
 *
 * An mbuf is free when it has no references. There is no free list, so taking and freeing are one atomic step
 * each, and a thread that dies between two steps leaves nothing half done. The search prefers low numbers, which
 * keeps the pages in use few and warm.
 *
 * An **indirect** mbuf has only a fragment's header. Its payload is in another mbuf, which many may refer to.
 *
 * The upper half of each size class is its **headroom**, which is kept from links that might hold it for long.
 */
import { addon } from '../native/addon.js';
import { Block } from './block.js';
import { CACHE_LINE_WORDS, Layout } from './layout.js';

export type MbufId = number;
/** No mbuf has this number, so zeroed memory refers to none. */
export const NO_MBUF = 0;

/** No use can take another's mbufs. */
export const enum Reserve {
  Transmit,
  Receive,
  Control,
  /** Cipher records on their way to a socket, and from one. */
  Encrypt,
  Decrypt,
}

/** A power of two plus room for headers, so that a message of a round size fits the mbuf of that size. */
export const SMALL_MBUF_BYTES = 2 * 1024 + 128;
export const MEDIUM_MBUF_BYTES = 64 * 1024 + 128;
export const LARGE_MBUF_BYTES = 1024 * 1024 + 128;

const DATA_SIZE_CLASSES = [
  { mbufBytes: SMALL_MBUF_BYTES, count: 12_288, perBlock: 512 },
  { mbufBytes: MEDIUM_MBUF_BYTES, count: 1024, perBlock: 16 },
  { mbufBytes: LARGE_MBUF_BYTES, count: 64, perBlock: 1 },
];
export const MEDIUM_HEADROOM_COUNT = DATA_SIZE_CLASSES[1].count / 2;
const CONTROL_SIZE_CLASSES = [{ mbufBytes: 64, count: 8192, perBlock: 8192 }];

/** One cipher record of the full size, and as many as one system call moves. */
export const CIPHER_RECORD_BYTES = 16 * 1024 + 64;
export const CIPHER_BATCH_BYTES = 32 * (16 * 1024 + 32);
/** A link holds one while its socket is full. There are more than links that can stall before new ones are refused. */
const ENCRYPT_SIZE_CLASSES = [
  { mbufBytes: 1024 + 128, count: 16_384, perBlock: 1 },
  { mbufBytes: MEDIUM_MBUF_BYTES, count: 512, perBlock: 1 },
  { mbufBytes: CIPHER_BATCH_BYTES, count: 32, perBlock: 1 },
];
/** A link holds one while it waits for the rest of a record. */
const DECRYPT_SIZE_CLASSES = [
  { mbufBytes: CIPHER_RECORD_BYTES, count: 4096, perBlock: 1 },
  { mbufBytes: CIPHER_BATCH_BYTES, count: 32, perBlock: 1 },
];

/** The mbufs of one size in one reserve. */
interface SizeClass {
  readonly mbufBytes: number;
  readonly count: number;
  /** Application threads see a size class in blocks, since cloning a view copies all of its buffer. */
  readonly perBlock: number;
  readonly first: MbufId;
  readonly offset: number;
  readonly hint: number;
}

function planSizeClasses(): { reserves: SizeClass[][]; sizeClassOf: SizeClass[]; dataBytes: number } {
  const sizeClassOf = new Array<SizeClass>(NO_MBUF + 1);
  let dataBytes = 0;
  let hint = 0;
  const byReserve = [
    DATA_SIZE_CLASSES,
    DATA_SIZE_CLASSES,
    CONTROL_SIZE_CLASSES,
    ENCRYPT_SIZE_CLASSES,
    DECRYPT_SIZE_CLASSES,
  ];
  const reserves = byReserve.map((sizes) =>
    sizes.map(({ mbufBytes, count, perBlock }) => {
      const sizeClass = { mbufBytes, count, perBlock, first: sizeClassOf.length, offset: dataBytes, hint };
      for (let i = 0; i < count; i++) sizeClassOf.push(sizeClass);
      dataBytes += count * mbufBytes;
      hint += CACHE_LINE_WORDS;
      return sizeClass;
    }),
  );
  return { reserves, sizeClassOf, dataBytes };
}

const { reserves, sizeClassOf, dataBytes } = planSizeClasses();
export const MBUF_ID_LIMIT = sizeClassOf.length;

/** Small mbufs that new connections leave to those that are open. */
const LAST_RESORT_COUNT = 2048;

export function isHeadroom(mbuf: MbufId): boolean {
  const { first, count } = sizeClassOf[mbuf];
  return mbuf - first >= count >> 1;
}

/** The index of the smallest size class that holds so much, or of the largest. */
function sizeFor(sizeClasses: readonly SizeClass[], wantedBytes: number): number {
  let size = 0;
  while (size < sizeClasses.length - 1 && sizeClasses[size].mbufBytes < wantedBytes) size++;
  return size;
}

/** Decides who may take from a size class's headroom, once its lower half is in use. */
export interface HeadroomPolicy {
  admits(mbufBytes: number, countFree: () => number): boolean;
}

/** The word behind a size class's hint. It spares each of a thousand waiting links a search of thousands of states. */
const LOWER_HALF_IS_FULL = 1;

const OWNER_SHIFT = 16;
const REFERENCES = (1 << OWNER_SHIFT) - 1;

export class MbufPool {
  readonly bytes: Uint8Array;
  readonly halves: Uint16Array;
  readonly words: Int32Array;
  private readonly states: Int32Array;
  private readonly hints: Int32Array;
  private readonly attached: Int32Array;
  private readonly blocks = new Map<MbufId, Block>();

  static get byteLength(): number {
    return Layout.measure((layout) => new MbufPool(layout));
  }

  static createBuffer(): SharedArrayBuffer {
    return Layout.allocate((layout) => new MbufPool(layout));
  }

  constructor(layout: Layout) {
    this.states = layout.words(MBUF_ID_LIMIT);
    this.hints = layout.words(reserves.flat().length * CACHE_LINE_WORDS);
    this.attached = layout.words(MBUF_ID_LIMIT);
    this.words = layout.words(dataBytes / 4);
    this.halves = new Uint16Array(this.words.buffer, this.words.byteOffset, 2 * this.words.length);
    this.bytes = new Uint8Array(this.words.buffer, this.words.byteOffset, this.words.byteLength);
  }

  /**
   * An mbuf with one reference: the smallest that holds `wantedBytes`, or, when those are taken, a smaller one
   * of at least `minBytes`.
   */
  allocate(
    reserve: Reserve,
    wantedBytes: number,
    owner: number,
    headroom: boolean | HeadroomPolicy = true,
    minBytes = 0,
  ): MbufId {
    const sizeClasses = reserves[reserve];
    let mbuf = NO_MBUF;
    for (let size = sizeFor(sizeClasses, wantedBytes); size >= 0 && mbuf === NO_MBUF; size--) {
      const sizeClass = sizeClasses[size];
      if (sizeClass.mbufBytes < minBytes) break;
      mbuf = headroom === true ? this.take(sizeClass, sizeClass.count, owner) : this.takeLowerHalf(sizeClass, owner);
      if (mbuf === NO_MBUF && typeof headroom === 'object') mbuf = this.takeHeadroom(sizeClass, headroom, owner);
    }
    return mbuf;
  }

  /** Whether an mbuf of the right size is free, among that share of them which has the lowest numbers. */
  hasFree(reserve: Reserve, wantedBytes: number, share: number): boolean {
    const { first, count, hint } = reserves[reserve][sizeFor(reserves[reserve], wantedBytes)];
    const limit = count * share;
    for (let tried = 0, index = this.hints[hint]; tried < limit; tried++, index++) {
      if (index >= limit) index = 0;
      if ((this.states[first + index] & REFERENCES) === 0) return true;
    }
    return false;
  }

  /** Only for a caller that holds a reference already. */
  retain(mbuf: MbufId): void {
    Atomics.add(this.states, mbuf, 1);
  }

  /** Drops one reference. True for the one caller that dropped the last, and thereby freed the mbuf. */
  release(mbuf: MbufId): boolean {
    if ((Atomics.sub(this.states, mbuf, 1) & REFERENCES) !== 1) return false;
    const { hint, first } = sizeClassOf[mbuf];
    const isFull = hint + LOWER_HALF_IS_FULL;
    if (Atomics.load(this.hints, isFull) === 1 && !isHeadroom(mbuf)) this.hints[isFull] = 0;
    if (mbuf - first < this.hints[hint]) this.hints[hint] = mbuf - first;
    return true;
  }

  /** Makes it indirect. The caller holds a reference to both. */
  attach(mbuf: MbufId, payload: MbufId): void {
    this.retain(payload);
    this.attached[mbuf] = payload;
  }

  /** NO_MBUF unless it is indirect. */
  payloadOf(mbuf: MbufId): MbufId {
    return this.attached[mbuf];
  }

  /** Call it before a posted mbuf is released. */
  detach(mbuf: MbufId): void {
    const payload = this.attached[mbuf];
    if (payload === NO_MBUF) return;
    this.attached[mbuf] = NO_MBUF;
    this.release(payload);
  }

  /** Frees all mbufs of an owner that no thread works for any more. */
  reclaim(owner: number): void {
    for (let mbuf = 0; mbuf < MBUF_ID_LIMIT; mbuf++) {
      const state = Atomics.load(this.states, mbuf);
      if (state >> OWNER_SHIFT !== owner) continue;
      // A free one is not indirect, and another owner may be taking it.
      if (state & REFERENCES) this.attached[mbuf] = NO_MBUF;
      Atomics.compareExchange(this.states, mbuf, state, 0);
    }
    this.hints.fill(0);
  }

  /** Whether stalled links hold so many that a new one should be refused. */
  get isNearlyExhausted(): boolean {
    const [{ first, count }] = reserves[Reserve.Transmit];
    return this.states.subarray(first, first + count - LAST_RESORT_COUNT).every((state) => state & REFERENCES);
  }

  /** Whether so many of the larger mbufs are in use that the next may come from the headroom. */
  isUnderPressure(reserve: Reserve): boolean {
    return reserves[reserve].slice(1).some((sizeClass) => this.countFree(sizeClass) <= sizeClass.count >> 1);
  }

  countInUse(): number {
    return this.states.reduce((count, state) => (state & REFERENCES ? count + 1 : count), 0);
  }

  /** Gives the pages back to the system. No thread may hold or take an mbuf meanwhile. */
  trim(): void {
    addon.discard(this.bytes, false);
  }

  capacityOf(mbuf: MbufId): number {
    return sizeClassOf[mbuf].mbufBytes;
  }

  /** Where the mbuf starts in `bytes`. */
  offsetOf(mbuf: MbufId): number {
    const { offset, first, mbufBytes } = sizeClassOf[mbuf];
    return offset + (mbuf - first) * mbufBytes;
  }

  blockOf(mbuf: MbufId): Block {
    const { first, perBlock, mbufBytes } = sizeClassOf[mbuf];
    const leader = mbuf - ((mbuf - first) % perBlock);
    let block = this.blocks.get(leader);
    // An empty one has been detached by a handler.
    if (!block || block.bytes.length === 0) {
      block = new Block(addon.alias(this.bytes, this.offsetOf(leader), perBlock * mbufBytes));
      this.blocks.set(leader, block);
    }
    return block;
  }

  /** Where the mbuf starts in its block. */
  offsetInBlock(mbuf: MbufId): number {
    const { first, perBlock, mbufBytes } = sizeClassOf[mbuf];
    return ((mbuf - first) % perBlock) * mbufBytes;
  }

  private countFree({ first, count }: SizeClass, from = 0): number {
    let free = 0;
    for (let index = from; index < count; index++) if ((this.states[first + index] & REFERENCES) === 0) free++;
    return free;
  }

  private takeLowerHalf(sizeClass: SizeClass, owner: number): MbufId {
    const isFull = sizeClass.hint + LOWER_HALF_IS_FULL;
    if (this.hints[isFull] === 1) return NO_MBUF;
    let mbuf = this.take(sizeClass, sizeClass.count >> 1, owner);
    if (mbuf !== NO_MBUF) return mbuf;
    // A release is either found by the second search, or sees the flag. On arm64 only the load keeps that search behind.
    Atomics.store(this.hints, isFull, 1);
    Atomics.load(this.hints, isFull);
    mbuf = this.take(sizeClass, sizeClass.count >> 1, owner);
    if (mbuf !== NO_MBUF) this.hints[isFull] = 0;
    return mbuf;
  }

  /** Apart from `allocate`, so that only a call which comes here pays for the closure. */
  private takeHeadroom(sizeClass: SizeClass, policy: HeadroomPolicy, owner: number): MbufId {
    const half = sizeClass.count >> 1;
    if (!policy.admits(sizeClass.mbufBytes, () => this.countFree(sizeClass, half))) return NO_MBUF;
    this.hints[sizeClass.hint] = Math.max(this.hints[sizeClass.hint], half);
    return this.take(sizeClass, sizeClass.count, owner);
  }

  private take({ first, hint }: SizeClass, count: number, owner: number): MbufId {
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
    return NO_MBUF;
  }
}
