import type { Layout } from '../../memory/layout.js';
import { Lists } from '../../memory/lists.js';
import { FRAGMENT_ID_LIMIT, type FragmentId, SMALL_FRAGMENT_BYTES } from '../../memory/pool.js';
import { NONE, Table } from '../../memory/table.js';
import { HEADER_BYTES, Kind, kindOf, lengthOf, subjectOf } from '../../wire/fragment.js';
import { AFTER_ALL, type ChunkHeader, Size } from '../../wire/segment.js';
import { Ordering, orderingOf } from '../ordering.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { OrderingTails } from './ordering-tails.js';
import type { DatagramDevice, ReliableContext } from './context.js';

/** The queues in which a fragment waits for its first transmission. */
export const enum Stage {
  /** It has no position yet, as it or one before it is still open. */
  Posted,
  /** Small, and with no earlier fragment of its ordering in Bulk. */
  Urgent,
  Bulk,
  Sent,
}

const enum Held {
  Stage,
  Position,
  Span,
  After,
  SentBytes,
  UnacknowledgedBytes,
  Width,
}

const enum Field {
  NextPosition,
  /** The position that a fragment must follow if no earlier one of its ordering is held. */
  Floor,
  Width,
}

/** Keeps each link's fragments from their posting until the peer has acknowledged them and all before them. */
export class SendQueue {
  private readonly links: Table<Field>;
  private readonly fragments: Table<Held>;
  private readonly waiting: Lists;
  /** Those that have a position, in its order. */
  private readonly placed: Lists;
  private readonly tails: OrderingTails;

  constructor(
    layout: Layout,
    private readonly context: ReliableContext,
    private readonly device: DatagramDevice,
  ) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
    this.fragments = new Table(layout, FRAGMENT_ID_LIMIT, Held.Width);
    this.waiting = new Lists(layout, MAX_LINKS * Stage.Sent, FRAGMENT_ID_LIMIT);
    this.placed = new Lists(layout, MAX_LINKS, FRAGMENT_ID_LIMIT);
    this.tails = new OrderingTails(layout);
  }

  attach(link: LinkId, firstPosition: number): void {
    this.links.set(link, Field.NextPosition, firstPosition);
    this.links.set(link, Field.Floor, firstPosition);
  }

  /** Releases every fragment once, whatever its stage. */
  detach(link: LinkId): void {
    const { waiting, placed } = this;
    while (waiting.shift(queueOf(link, Stage.Urgent)) !== NONE);
    while (waiting.shift(queueOf(link, Stage.Bulk)) !== NONE);
    while (placed.first(link) !== NONE) this.release(link, placed.shift(link));
    while (this.first(link, Stage.Posted) !== NONE) this.release(link, waiting.shift(queueOf(link, Stage.Posted)));
  }

  isEmpty(link: LinkId): boolean {
    return this.placed.first(link) === NONE && this.first(link, Stage.Posted) === NONE;
  }

  first(link: LinkId, stage: Stage): FragmentId {
    return this.waiting.first(queueOf(link, stage));
  }

  post(link: LinkId, fragment: FragmentId): void {
    this.waiting.push(queueOf(link, Stage.Posted), fragment);
  }

  /** Gives positions to the posted fragments, up to the first that is open. */
  admit(link: LinkId): void {
    for (let next = this.first(link, Stage.Posted); next !== NONE; next = this.first(link, Stage.Posted)) {
      if (!this.device.isSealed(link, next)) return;
      this.place(link, this.waiting.shift(queueOf(link, Stage.Posted)));
    }
  }

  positionOf(fragment: FragmentId): number {
    return this.fragments.get(fragment, Held.Position);
  }

  sentBytesOf(fragment: FragmentId): number {
    return this.fragments.get(fragment, Held.SentBytes);
  }

  unsentBytesOf(fragment: FragmentId): number {
    return this.fragments.get(fragment, Held.Span) - this.sentBytesOf(fragment);
  }

  /** Fills in all but the length, for a chunk that starts `offset` into the fragment. Returns where its bytes lie. */
  describe(fragment: FragmentId, offset: number, chunk: ChunkHeader): number {
    const { pool } = this.context;
    const at = pool.offsetOf(fragment);
    chunk.position = this.positionOf(fragment) + offset;
    chunk.kind = kindOf(pool.words, at);
    chunk.subject = subjectOf(pool.words, at);
    chunk.restBytes = lengthOf(pool.words, at) - offset;
    chunk.after = offset === 0 ? this.fragments.get(fragment, Held.After) : chunk.position;
    return at + HEADER_BYTES + offset;
  }

  /** For bytes that have left for the first time. */
  onSent(link: LinkId, fragment: FragmentId, byteCount: number): void {
    const { fragments } = this;
    fragments.add(fragment, Held.SentBytes, byteCount);
    if (this.unsentBytesOf(fragment) > 0) return;
    this.waiting.remove(queueOf(link, fragments.get(fragment, Held.Stage)), fragment);
    fragments.set(fragment, Held.Stage, Stage.Sent);
  }

  /** Must be called exactly once for each byte. */
  onAcknowledged(fragment: FragmentId, byteCount: number): void {
    this.fragments.add(fragment, Held.UnacknowledgedBytes, -byteCount);
  }

  /** Fragments are released in order, so releasing a FlushRequest acknowledges all before it. */
  releaseAcknowledged(link: LinkId): void {
    const { placed, fragments } = this;
    const { pool, completions } = this.context;
    for (let oldest = placed.first(link); oldest !== NONE; oldest = placed.first(link)) {
      if (fragments.get(oldest, Held.UnacknowledgedBytes) > 0) return;
      const at = pool.offsetOf(oldest);
      if (kindOf(pool.words, at) === Kind.FlushRequest) completions.acknowledged(link, subjectOf(pool.words, at) | 0);
      this.raiseFloor(link, oldest);
      this.release(link, placed.shift(link));
    }
  }

  private place(link: LinkId, fragment: FragmentId): void {
    const { links, fragments } = this;
    const { pool } = this.context;
    const at = pool.offsetOf(fragment);
    const kind = kindOf(pool.words, at);
    const span = lengthOf(pool.words, at) || Size.EmptySpan;
    const ordering = orderingOf(kind, subjectOf(pool.words, at));
    const previous =
      ordering === Ordering.Unordered || ordering === Ordering.Last
        ? NONE
        : this.tails.append(link, ordering, fragment);
    const after = previous === NONE ? links.get(link, Field.Floor) : this.endOf(previous);
    const followsBulk =
      ordering === Ordering.Last || (previous !== NONE && fragments.get(previous, Held.Stage) === Stage.Bulk);
    const stage = followsBulk || span > SMALL_FRAGMENT_BYTES ? Stage.Bulk : Stage.Urgent;

    fragments.set(fragment, Held.Stage, stage);
    fragments.set(fragment, Held.Position, links.add(link, Field.NextPosition, span) - span);
    fragments.set(fragment, Held.Span, span);
    fragments.set(fragment, Held.After, ordering === Ordering.Last ? AFTER_ALL : after);
    fragments.set(fragment, Held.SentBytes, 0);
    fragments.set(fragment, Held.UnacknowledgedBytes, span);
    this.placed.push(link, fragment);
    this.waiting.push(queueOf(link, stage), fragment);
    // Nothing may overtake Ready: until then the peer has no connection to deliver to.
    if (kind === Kind.Ready) this.raiseFloor(link, fragment);
  }

  private raiseFloor(link: LinkId, fragment: FragmentId): void {
    this.links.set(link, Field.Floor, Math.max(this.links.get(link, Field.Floor), this.endOf(fragment)));
  }

  private endOf(fragment: FragmentId): number {
    return this.positionOf(fragment) + this.fragments.get(fragment, Held.Span);
  }

  private release(link: LinkId, fragment: FragmentId): void {
    this.tails.forget(fragment);
    this.context.completions.sent(link, fragment);
  }
}

function queueOf(link: LinkId, stage: Stage): number {
  return link * Stage.Sent + stage;
}
