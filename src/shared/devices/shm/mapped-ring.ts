import { Block } from '../../memory/block.js';
import { addon, WOULD_BLOCK } from '../../native/addon.js';
import { isHangUp } from '../../native/errno.js';
import { RING_BYTES } from '../../wire/shm-ring.js';

export const FIRST_VIEW_BYTES = 64 * 1024;

const DOORBELL = new Uint8Array(new ArrayBuffer(1));
const DOORBELL_SPAN = Int32Array.of(0, 1);

/** One thread's view of a ring, and the doorbell socket that wakes the ring's other side. */
export class MappedRing {
  /** Covers no more than has been needed: V8 counts a view's whole length towards its next collection. */
  private view: Block;

  constructor(
    readonly mapping: number,
    readonly socket: number,
  ) {
    this.view = new Block(addon.view(mapping, FIRST_VIEW_BYTES));
  }

  /** The current view, or a new one if a handler has detached its buffer. */
  get block(): Block {
    return this.cover(FIRST_VIEW_BYTES);
  }

  /** `end` is at most RING_BYTES. */
  cover(end: number): Block {
    if (end > this.view.bytes.length) this.view = new Block(addon.view(this.mapping, Math.min(8 * end, RING_BYTES)));
    return this.view;
  }

  /**
   * Rings the peer's doorbell. Returns 0 or -errno. A full socket is no failure, since a wake-up is already pending;
   * nor is a closed one, which the queue reports.
   */
  ringPeer(): number {
    const result = addon.send(this.socket, DOORBELL, DOORBELL_SPAN, 1);
    return result > 0 || result === WOULD_BLOCK || isHangUp(result) ? 0 : result;
  }
}
