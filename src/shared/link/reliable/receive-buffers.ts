import { IndexSet } from '../../memory/index-set.js';
import type { Layout } from '../../memory/layout.js';
import { type FragmentId, NO_FRAGMENT, Reserve, SMALL_FRAGMENT_BYTES } from '../../memory/pool.js';
import { NONE, Table } from '../../memory/table.js';
import { AFTER_ALL, type ChunkHeader, Size } from '../../wire/segment.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { Bound, Ranges } from './ranges.js';
import type { ReliableContext } from './context.js';

/** Bytes that are out of order may take half. Those in order need one for each link and each pool fragment. */
const CAPACITY = 4 * MAX_LINKS;
const MAX_PER_LINK = 2048;

const enum ReceiveBuffer {
  /** NO_FRAGMENT once it has been delivered. */
  Fragment = Bound.Width,
  MissingBytes,
  /** Of the payload: 0 for an empty fragment. */
  Length,
  Kind,
  Subject,
  After,
  /** `cutIfStalled` has seen it. */
  IsStale,
  Width,
}

export const enum FlowState {
  Open,
  /** A landing is due, and the inbox has no room for it. */
  BackedUp,
  /** The shard has found a fragment to break the protocol. */
  Broken,
}

const enum Field {
  FlowState,
  Width,
}

/**
 * The pool memory in which a link's chunks are put together, and the order in which it is delivered. A landing covers
 * the rest of a fragment from the first chunk seen, or less when memory is short. It is delivered when it is full and
 * what it comes after has been. Delivered landings stay as ranges, joined; the first covers all that is in order.
 */
export class ReceiveBuffers {
  /** The links that have a landing which is larger than the smallest, and perhaps others. */
  readonly holders: IndexSet;
  private readonly ranges: Ranges<ReceiveBuffer>;
  private readonly links: Table<Field>;

  constructor(
    layout: Layout,
    private readonly context: ReliableContext,
  ) {
    this.holders = new IndexSet(layout, MAX_LINKS);
    this.ranges = new Ranges(layout, CAPACITY, ReceiveBuffer.Width);
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  attach(link: LinkId, firstPosition: number): void {
    const { ranges } = this;
    ranges.slab.set(ranges.insert(link, NONE, 0, firstPosition), ReceiveBuffer.Fragment, NO_FRAGMENT);
    this.links.set(link, Field.FlowState, FlowState.Open);
  }

  detach(link: LinkId): void {
    const { ranges } = this;
    for (let receiveBuffer = ranges.first(link); receiveBuffer !== NONE; receiveBuffer = ranges.next(receiveBuffer)) {
      if (!this.isDelivered(receiveBuffer)) this.context.pool.release(this.fragmentOf(receiveBuffer));
    }
    ranges.clear(link);
    this.holders.delete(link);
  }

  flowOf(link: LinkId): FlowState {
    return this.links.get(link, Field.FlowState);
  }

  endOf(receiveBuffer: number): number {
    return this.ranges.endOf(receiveBuffer);
  }

  /** Where in the pool's bytes a position goes. */
  offsetOf(receiveBuffer: number, position: number): number {
    return this.context.pool.offsetOf(this.fragmentOf(receiveBuffer)) + position - this.ranges.startOf(receiveBuffer);
  }

  /**
   * The landing for a chunk whose first byte has not arrived before, or NONE. One that is out of order leaves memory
   * for those that are in order, since it may have to wait for them.
   */
  receiveBufferFor(link: LinkId, chunk: ChunkHeader, isInOrder: boolean): number {
    const { ranges } = this;
    const { slab } = ranges;
    const { position, restBytes } = chunk;
    const previous = ranges.find(link, position);
    // An empty chunk amid a payload would leave what lay in the pool to be delivered.
    if (position < ranges.endOf(previous)) return restBytes > 0 || this.isEmpty(previous) ? previous : NONE;
    if (!isInOrder && this.isCrowded(link)) return NONE;

    const { pool, owner } = this.context;
    const wantedBytes = Math.min(restBytes || Size.EmptySpan, ranges.startAfter(previous) - position);
    const fragment = pool.allocate(Reserve.Receive, wantedBytes, owner, isInOrder);
    if (fragment === NO_FRAGMENT) return NONE;
    const span = Math.min(wantedBytes, pool.capacityOf(fragment));
    const receiveBuffer = ranges.insert(link, previous, position, position + span);
    slab.set(receiveBuffer, ReceiveBuffer.Fragment, fragment);
    slab.set(receiveBuffer, ReceiveBuffer.MissingBytes, span);
    slab.set(receiveBuffer, ReceiveBuffer.Length, restBytes === 0 ? 0 : span);
    slab.set(receiveBuffer, ReceiveBuffer.Kind, chunk.kind);
    slab.set(receiveBuffer, ReceiveBuffer.Subject, chunk.subject);
    slab.set(receiveBuffer, ReceiveBuffer.After, Math.min(chunk.after, position));
    slab.set(receiveBuffer, ReceiveBuffer.IsStale, 0);
    if (span > SMALL_FRAGMENT_BYTES) this.holders.add(link);
    return receiveBuffer;
  }

  /** For one of the `holders`. True if the landing that waits at `firstMissing` has been ended there. */
  cutIfStalled(link: LinkId, firstMissing: number): boolean {
    const { ranges } = this;
    const { slab } = ranges;
    if (ranges.size(link) === 1) this.holders.delete(link);
    const receiveBuffer = ranges.find(link, firstMissing);
    const restBytes = ranges.endOf(receiveBuffer) - firstMissing;
    // Bytes behind a gap have been acknowledged, and must stay.
    if (restBytes <= 0 || restBytes !== slab.get(receiveBuffer, ReceiveBuffer.MissingBytes)) return false;
    if (firstMissing === ranges.startOf(receiveBuffer)) return false;
    if (this.context.pool.capacityOf(this.fragmentOf(receiveBuffer)) === SMALL_FRAGMENT_BYTES) return false;
    if (slab.add(receiveBuffer, ReceiveBuffer.IsStale, 1) === 1) return false;
    slab.set(receiveBuffer, Bound.End, firstMissing);
    slab.add(receiveBuffer, ReceiveBuffer.Length, -restBytes);
    this.fill(link, receiveBuffer, restBytes);
    return true;
  }

  /** Call it when that many new bytes have been copied to the landing. */
  fill(link: LinkId, receiveBuffer: number, byteCount: number): void {
    if (this.ranges.slab.add(receiveBuffer, ReceiveBuffer.MissingBytes, -byteCount) > 0) return;
    if (this.flowOf(link) === FlowState.Open && this.isDue(link, receiveBuffer)) this.deliverFrom(link, receiveBuffer);
  }

  /** For a link that is backed up. */
  resume(link: LinkId): void {
    this.links.set(link, Field.FlowState, FlowState.Open);
    this.deliverFrom(link, this.ranges.first(link));
  }

  /** A landing comes only after earlier ones, so one pass finds all that are due. */
  private deliverFrom(link: LinkId, first: number): void {
    const { ranges } = this;
    for (let receiveBuffer = first; receiveBuffer !== NONE; receiveBuffer = ranges.next(receiveBuffer)) {
      if (!this.isDue(link, receiveBuffer)) continue;
      const flow = this.context.completions.canReceive(link) ? this.deliver(link, receiveBuffer) : FlowState.BackedUp;
      if (flow !== FlowState.Open) return this.links.set(link, Field.FlowState, flow);
      this.joinNext(link, receiveBuffer);
      const previous = ranges.previous(receiveBuffer);
      if (this.joinNext(link, previous)) receiveBuffer = previous;
    }
  }

  private deliver(link: LinkId, receiveBuffer: number): FlowState {
    const { slab } = this.ranges;
    const { pool, completions } = this.context;
    const fragment = this.fragmentOf(receiveBuffer);
    const kind = slab.get(receiveBuffer, ReceiveBuffer.Kind);
    const subject = slab.get(receiveBuffer, ReceiveBuffer.Subject);
    const length = slab.get(receiveBuffer, ReceiveBuffer.Length);
    slab.set(receiveBuffer, ReceiveBuffer.Fragment, NO_FRAGMENT);
    const isSound = completions.received(link, kind, subject, fragment, pool.offsetInBlock(fragment), length);
    return isSound ? FlowState.Open : FlowState.Broken;
  }

  private isDue(link: LinkId, receiveBuffer: number): boolean {
    const { ranges } = this;
    if (this.isDelivered(receiveBuffer) || ranges.slab.get(receiveBuffer, ReceiveBuffer.MissingBytes) > 0) return false;
    const inOrderUpTo = ranges.endOf(ranges.first(link));
    const after = ranges.slab.get(receiveBuffer, ReceiveBuffer.After);
    if (after === AFTER_ALL) return ranges.startOf(receiveBuffer) === inOrderUpTo;
    if (after <= inOrderUpTo) return true;
    let earlier = ranges.previous(receiveBuffer);
    while (ranges.startOf(earlier) >= after) earlier = ranges.previous(earlier);
    return this.isDelivered(earlier) && after <= ranges.endOf(earlier);
  }

  private joinNext(link: LinkId, receiveBuffer: number): boolean {
    const { ranges } = this;
    const touches = ranges.startAfter(receiveBuffer) === ranges.endOf(receiveBuffer);
    if (!touches || !this.isDelivered(receiveBuffer) || !this.isDelivered(ranges.next(receiveBuffer))) return false;
    ranges.absorbNext(link, receiveBuffer);
    return true;
  }

  private isCrowded(link: LinkId): boolean {
    return this.ranges.size(link) >= MAX_PER_LINK || this.ranges.slab.isHalfTaken;
  }

  private isEmpty(receiveBuffer: number): boolean {
    return this.ranges.slab.get(receiveBuffer, ReceiveBuffer.Length) === 0;
  }

  private isDelivered(receiveBuffer: number): boolean {
    return this.fragmentOf(receiveBuffer) === NO_FRAGMENT;
  }

  private fragmentOf(receiveBuffer: number): FragmentId {
    return this.ranges.slab.get(receiveBuffer, ReceiveBuffer.Fragment);
  }
}
