import { IndexSet } from '../../memory/index-set.js';
import type { Layout } from '../../memory/layout.js';
import { type FragmentId, NO_FRAGMENT, Reserve, SMALL_FRAGMENT_BYTES } from '../../memory/pool.js';
import { NONE, Table } from '../../memory/table.js';
import { AFTER_ALL, type ChunkHeader, Size } from '../../wire/segment.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { Bound, Ranges } from './ranges.js';
import type { Surroundings } from './surroundings.js';

/** Bytes that are out of order may take half. Those in order need one for each link and each pool fragment. */
const CAPACITY = 4 * MAX_LINKS;
const MOST_PER_LINK = 2048;

const enum Landing {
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

export const enum Flow {
  Open,
  /** A landing is due, and the inbox has no room for it. */
  BackedUp,
  /** The shard has found a fragment to break the protocol. */
  Broken,
}

const enum Field {
  Flow,
  Width,
}

/**
 * The pool memory in which a link's chunks are put together, and the order in which it is delivered. A landing covers
 * the rest of a fragment from the first chunk seen, or less when memory is short. It is delivered when it is full and
 * what it comes after has been. Delivered landings stay as ranges, joined; the first covers all that is in order.
 */
export class Landings {
  /** The links that have a landing which is larger than the smallest, and perhaps others. */
  readonly holders: IndexSet;
  private readonly ranges: Ranges<Landing>;
  private readonly links: Table<Field>;

  constructor(
    layout: Layout,
    private readonly surroundings: Surroundings,
  ) {
    this.holders = new IndexSet(layout, MAX_LINKS);
    this.ranges = new Ranges(layout, CAPACITY, Landing.Width);
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  attach(link: LinkId, firstPosition: number): void {
    const { ranges } = this;
    ranges.slab.set(ranges.insert(link, NONE, 0, firstPosition), Landing.Fragment, NO_FRAGMENT);
    this.links.set(link, Field.Flow, Flow.Open);
  }

  detach(link: LinkId): void {
    const { ranges } = this;
    for (let landing = ranges.first(link); landing !== NONE; landing = ranges.next(landing)) {
      if (!this.isDelivered(landing)) this.surroundings.pool.release(this.fragmentOf(landing));
    }
    ranges.clear(link);
    this.holders.delete(link);
  }

  flowOf(link: LinkId): Flow {
    return this.links.get(link, Field.Flow);
  }

  endOf(landing: number): number {
    return this.ranges.endOf(landing);
  }

  /** Where in the pool's bytes a position goes. */
  offsetOf(landing: number, position: number): number {
    return this.surroundings.pool.offsetOf(this.fragmentOf(landing)) + position - this.ranges.startOf(landing);
  }

  /**
   * The landing for a chunk whose first byte has not arrived before, or NONE. One that is out of order leaves memory
   * for those that are in order, since it may have to wait for them.
   */
  landingFor(link: LinkId, chunk: ChunkHeader, isInOrder: boolean): number {
    const { ranges } = this;
    const { slab } = ranges;
    const { position, restBytes } = chunk;
    const previous = ranges.find(link, position);
    // An empty chunk amid a payload would leave what lay in the pool to be delivered.
    if (position < ranges.endOf(previous)) return restBytes > 0 || this.isEmpty(previous) ? previous : NONE;
    if (!isInOrder && this.isCrowded(link)) return NONE;

    const { pool, owner } = this.surroundings;
    const wantedBytes = Math.min(restBytes || Size.EmptySpan, ranges.startAfter(previous) - position);
    const fragment = pool.allocate(Reserve.Receive, wantedBytes, owner, isInOrder);
    if (fragment === NO_FRAGMENT) return NONE;
    const span = Math.min(wantedBytes, pool.capacityOf(fragment));
    const landing = ranges.insert(link, previous, position, position + span);
    slab.set(landing, Landing.Fragment, fragment);
    slab.set(landing, Landing.MissingBytes, span);
    slab.set(landing, Landing.Length, restBytes === 0 ? 0 : span);
    slab.set(landing, Landing.Kind, chunk.kind);
    slab.set(landing, Landing.Subject, chunk.subject);
    slab.set(landing, Landing.After, Math.min(chunk.after, position));
    slab.set(landing, Landing.IsStale, 0);
    if (span > SMALL_FRAGMENT_BYTES) this.holders.add(link);
    return landing;
  }

  /** For one of the `holders`. True if the landing that waits at `firstMissing` has been ended there. */
  cutIfStalled(link: LinkId, firstMissing: number): boolean {
    const { ranges } = this;
    const { slab } = ranges;
    if (ranges.size(link) === 1) this.holders.delete(link);
    const landing = ranges.find(link, firstMissing);
    const restBytes = ranges.endOf(landing) - firstMissing;
    // Bytes behind a gap have been acknowledged, and must stay.
    if (restBytes <= 0 || restBytes !== slab.get(landing, Landing.MissingBytes)) return false;
    if (firstMissing === ranges.startOf(landing)) return false;
    if (this.surroundings.pool.capacityOf(this.fragmentOf(landing)) === SMALL_FRAGMENT_BYTES) return false;
    if (slab.add(landing, Landing.IsStale, 1) === 1) return false;
    slab.set(landing, Bound.End, firstMissing);
    slab.add(landing, Landing.Length, -restBytes);
    this.fill(link, landing, restBytes);
    return true;
  }

  /** Call it when that many new bytes have been copied to the landing. */
  fill(link: LinkId, landing: number, byteCount: number): void {
    if (this.ranges.slab.add(landing, Landing.MissingBytes, -byteCount) > 0) return;
    if (this.flowOf(link) === Flow.Open && this.isDue(link, landing)) this.deliverFrom(link, landing);
  }

  /** For a link that is backed up. */
  resume(link: LinkId): void {
    this.links.set(link, Field.Flow, Flow.Open);
    this.deliverFrom(link, this.ranges.first(link));
  }

  /** A landing comes only after earlier ones, so one pass finds all that are due. */
  private deliverFrom(link: LinkId, first: number): void {
    const { ranges } = this;
    for (let landing = first; landing !== NONE; landing = ranges.next(landing)) {
      if (!this.isDue(link, landing)) continue;
      const flow = this.surroundings.completions.canReceive(link) ? this.deliver(link, landing) : Flow.BackedUp;
      if (flow !== Flow.Open) return this.links.set(link, Field.Flow, flow);
      this.joinNext(link, landing);
      const previous = ranges.previous(landing);
      if (this.joinNext(link, previous)) landing = previous;
    }
  }

  private deliver(link: LinkId, landing: number): Flow {
    const { slab } = this.ranges;
    const { pool, completions } = this.surroundings;
    const fragment = this.fragmentOf(landing);
    const kind = slab.get(landing, Landing.Kind);
    const subject = slab.get(landing, Landing.Subject);
    const length = slab.get(landing, Landing.Length);
    slab.set(landing, Landing.Fragment, NO_FRAGMENT);
    const isSound = completions.received(link, kind, subject, fragment, pool.offsetInBlock(fragment), length);
    return isSound ? Flow.Open : Flow.Broken;
  }

  private isDue(link: LinkId, landing: number): boolean {
    const { ranges } = this;
    if (this.isDelivered(landing) || ranges.slab.get(landing, Landing.MissingBytes) > 0) return false;
    const inOrderUpTo = ranges.endOf(ranges.first(link));
    const after = ranges.slab.get(landing, Landing.After);
    if (after === AFTER_ALL) return ranges.startOf(landing) === inOrderUpTo;
    if (after <= inOrderUpTo) return true;
    let earlier = ranges.previous(landing);
    while (ranges.startOf(earlier) >= after) earlier = ranges.previous(earlier);
    return this.isDelivered(earlier) && after <= ranges.endOf(earlier);
  }

  private joinNext(link: LinkId, landing: number): boolean {
    const { ranges } = this;
    const touches = ranges.startAfter(landing) === ranges.endOf(landing);
    if (!touches || !this.isDelivered(landing) || !this.isDelivered(ranges.next(landing))) return false;
    ranges.absorbNext(link, landing);
    return true;
  }

  private isCrowded(link: LinkId): boolean {
    return this.ranges.size(link) >= MOST_PER_LINK || this.ranges.slab.isHalfTaken;
  }

  private isEmpty(landing: number): boolean {
    return this.ranges.slab.get(landing, Landing.Length) === 0;
  }

  private isDelivered(landing: number): boolean {
    return this.fragmentOf(landing) === NO_FRAGMENT;
  }

  private fragmentOf(landing: number): FragmentId {
    return this.ranges.slab.get(landing, Landing.Fragment);
  }
}
