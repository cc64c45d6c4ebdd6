import { gatherBytes } from '../../memory/block.js';
import type { Layout } from '../../memory/layout.js';
import { NONE } from '../../memory/table.js';
import { type ChunkHeader, Size } from '../../wire/segment.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { ReceiveBuffers } from './receive-buffers.js';
import { Ranges } from './ranges.js';
import type { ReliableContext } from './context.js';

/** How far past the first missing byte a chunk may lie. No sender holds that much. */
const WINDOW_BYTES = 32 * 1024 * 1024;
const MAX_GAPS_PER_LINK = 2048;

export const enum Placed {
  New,
  Duplicate,
  OutOfWindow,
  /** There is no memory for bytes that are out of order. */
  Refused,
  /** There is no memory even for bytes that are in order. */
  Starved,
}

/** Reassembles fragments from chunks. It stores each byte once, however the chunks are ordered, repeated or cut. */
export class Reassembly {
  readonly receiveBuffers: ReceiveBuffers;
  /** The positions that have arrived. A link's first range begins at 0. */
  private readonly held: Ranges;

  constructor(
    layout: Layout,
    private readonly context: ReliableContext,
  ) {
    this.receiveBuffers = new ReceiveBuffers(layout, context);
    this.held = new Ranges(layout, 4 * MAX_LINKS);
  }

  attach(link: LinkId, firstPosition: number): void {
    this.held.insert(link, NONE, 0, firstPosition);
    this.receiveBuffers.attach(link, firstPosition);
  }

  detach(link: LinkId): void {
    this.held.clear(link);
    this.receiveBuffers.detach(link);
  }

  firstMissing(link: LinkId): number {
    return this.held.endOf(this.held.first(link));
  }

  /** For `count` chunks of one length that follow each other in a fragment, and lie `stride` apart in `source`. */
  place(link: LinkId, chunk: ChunkHeader, count: number, source: Uint8Array, from: number, stride: number): Placed {
    const { held, receiveBuffers } = this;
    const { position: start, length } = chunk;
    const end = start + (count * length || Size.EmptySpan);
    if (end > this.firstMissing(link) + WINDOW_BYTES) return Placed.OutOfWindow;

    let placed = Placed.Duplicate;
    while (chunk.position < end) {
      const { position } = chunk;
      const range = held.find(link, position);
      let upTo = held.endOf(range);
      if (position >= upTo) {
        const isInOrder = position === this.firstMissing(link);
        const makesGap = position > upTo;
        if (makesGap && (held.size(link) > MAX_GAPS_PER_LINK || held.rows.isHalfTaken)) return Placed.Refused;
        const buffer = receiveBuffers.bufferFor(link, chunk, isInOrder);
        if (buffer === NONE) return isInOrder ? Placed.Starved : Placed.Refused;

        upTo = Math.min(end, held.startAfter(range), receiveBuffers.endOf(buffer));
        const at = receiveBuffers.offsetOf(buffer, position);
        const { bytes } = this.context.pool;
        if (length > 0) gatherBytes(bytes, at, source, from, length, stride, position - start, upTo - position);
        held.cover(link, range, position, upTo);
        receiveBuffers.fill(link, buffer, upTo - position);
        placed = Placed.New;
      }
      chunk.advance(upTo - position);
    }
    return placed;
  }
}
