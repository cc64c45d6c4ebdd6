import { Claim, Commit, type TxQueue } from '../../link/transport.js';
import { HEADER_BYTES, Kind, writeHeader } from '../../wire/fragment.js';
import { FIRST_FRAGMENT_OFFSET, publishedWord, RING_BYTES, RingWord } from '../../wire/shm-ring.js';
import type { ShardRequests } from '../device.js';
import { FIRST_VIEW_BYTES, type MappedRing } from './mapped-ring.js';

/**
 * The writer wraps around within one area, and moves to the next when that is too small, so a quiet link touches few
 * pages. The last is over twice the largest fragment: wherever its position is, one side of an empty area has room.
 */
const AREA_BOUNDS = [FIRST_FRAGMENT_OFFSET, FIRST_VIEW_BYTES, 512 * 1024, RING_BYTES];
const LAST_AREA = AREA_BOUNDS.length - 2;

/** A fragment's own header, and one for a Jump behind it. The second also keeps a full ring from looking empty. */
const OVERHEAD_BYTES = 2 * HEADER_BYTES;

/** Writes fragments straight into the ring that the peer reads. */
export class RingTxQueue implements TxQueue {
  private readonly claimed: Claim;
  private area: number;
  private start: number;
  private end: number;
  private position: number;
  /** The reader's progress when it was last looked at, clamped to the area. */
  private released: number;
  private count: number;

  constructor(
    private readonly ring: MappedRing,
    private readonly requests: ShardRequests,
    saved: readonly number[] = [0, FIRST_FRAGMENT_OFFSET, FIRST_FRAGMENT_OFFSET, 0],
  ) {
    [this.area, this.position, this.released, this.count] = saved;
    [this.start, this.end] = AREA_BOUNDS.slice(this.area);
    this.claimed = new Claim(ring.cover(this.position + HEADER_BYTES), true);
  }

  get saved(): number[] {
    return [this.area, this.position, this.released, this.count];
  }

  claim(payloadBytes: number, wishBytes: number): Claim | undefined {
    if (!this.hasRoom(payloadBytes)) return undefined;
    if (this.roomAhead() < payloadBytes) this.jump(payloadBytes);
    const { claimed } = this;
    claimed.offset = this.position;
    claimed.payloadCapacity = Math.min(this.roomAhead(), wishBytes);
    claimed.block = this.ring.cover(this.position + OVERHEAD_BYTES + claimed.payloadCapacity);
    return claimed;
  }

  hasRoom(payloadBytes: number): boolean {
    if (this.roomAhead() >= payloadBytes || this.lookForRoom(payloadBytes) || this.area < LAST_AREA) return true;
    this.requests.wantRoom();
    Atomics.store(this.ring.block.words, RingWord.WriterWaits, 1);
    return this.lookForRoom(payloadBytes);
  }

  commit(payloadBytes: number, how: Commit): void {
    const { words } = this.ring.block;
    const open = how === Commit.Open;
    this.count = (this.count + 1) | 0;
    if (!open) this.position += HEADER_BYTES + payloadBytes;
    Atomics.store(words, RingWord.Published, publishedWord(this.count, open));
    if (Atomics.load(words, RingWord.ReaderAwake) === 0 && Atomics.exchange(words, RingWord.ReaderAwake, 1) === 0) {
      if (this.ring.ringPeer() < 0) this.requests.wantHeartbeat();
    }
  }

  sealed(payloadBytes: number): void {
    this.position += HEADER_BYTES + payloadBytes;
    // No doorbell: a reader does not sleep on an open fragment.
    Atomics.store(this.ring.block.words, RingWord.Published, publishedWord(this.count, false));
  }

  private lookForRoom(payloadBytes: number): boolean {
    const released = Atomics.load(this.ring.block.words, RingWord.Released) & ~7;
    this.released = Math.min(Math.max(released, this.start), this.end);
    return this.roomAhead() >= payloadBytes || this.roomAtStart() >= payloadBytes;
  }

  private roomAhead(): number {
    return (this.position < this.released ? this.released : this.end) - this.position - OVERHEAD_BYTES;
  }

  private roomAtStart(): number {
    return this.position < this.released ? -1 : this.released - this.start - OVERHEAD_BYTES;
  }

  private jump(payloadBytes: number): void {
    if (this.roomAtStart() < payloadBytes) {
      do {
        this.area++;
        this.start = this.released = AREA_BOUNDS[this.area];
        this.end = AREA_BOUNDS[this.area + 1];
      } while (this.end - this.start - OVERHEAD_BYTES < payloadBytes);
    }
    writeHeader(this.ring.block.words, this.position, Kind.Jump, this.start, 0);
    this.position = this.start;
  }
}
