import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { Size } from '../../wire/segment.js';
import { type LinkId, MAX_LINKS } from '../link.js';

const TRIES_PER_SIZE = 4;
/** The path's MTU may have grown, or packet loss may have misled the last search. */
const SEARCH_AGAIN_US = 30_000_000;
/** Rounds in a row in which large segments are lost while smaller ones arrive. */
const BLACK_HOLE_ROUNDS = 6;

const enum Field {
  /** What the path is known to carry. */
  BaseBytes,
  SegmentBytes,
  /** The search's upper bound, and the size to try next: 0 if no search is under way. */
  CeilingBytes,
  ProbeBytes,
  IsProbing,
  Failures,
  SearchUs,
  /** The largest size that has been lost since one as large was delivered, or 0. */
  SuspectBytes,
  SuspectRounds,
  /** The loss of a segment with a lower number than this says nothing new. */
  RoundEnd,
  Width,
}

/** Path MTU discovery: finds the largest segment that each link's path carries, by acknowledged probes (RFC 8899). */
export class PathMtu {
  private readonly links: Table<Field>;

  constructor(
    layout: Layout,
    private readonly device: { maxSegmentBytes(link: LinkId): number },
  ) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  /** Starts at `baseBytes`. The search begins when the link first has more than that to send. */
  attach(link: LinkId, baseBytes: number): void {
    this.links.clear(link);
    this.links.set(link, Field.BaseBytes, baseBytes);
    this.links.set(link, Field.SegmentBytes, baseBytes);
  }

  reset(link: LinkId): void {
    this.attach(link, this.baseBytes(link));
  }

  baseBytes(link: LinkId): number {
    return this.links.get(link, Field.BaseBytes);
  }

  segmentBytes(link: LinkId): number {
    return this.links.get(link, Field.SegmentBytes);
  }

  /** The size of a probe to send now, or 0. */
  takeProbe(link: LinkId, now: number): number {
    const { links } = this;
    if (now >= links.get(link, Field.SearchUs)) {
      links.set(link, Field.SearchUs, Infinity);
      links.set(link, Field.CeilingBytes, Math.min(this.device.maxSegmentBytes(link), Size.MaxSegment) & ~7);
      this.setNextProbe(link, links.get(link, Field.CeilingBytes), now);
    }
    const probeBytes = links.get(link, Field.IsProbing) ? 0 : links.get(link, Field.ProbeBytes);
    if (probeBytes > 0) links.set(link, Field.IsProbing, 1);
    return probeBytes;
  }

  onProbeEnded(link: LinkId, probeBytes: number, arrived: boolean, now: number): void {
    const { links } = this;
    if (probeBytes !== links.get(link, Field.ProbeBytes)) return;
    links.set(link, Field.IsProbing, 0);
    if (arrived) links.set(link, Field.SegmentBytes, probeBytes);
    else if (links.add(link, Field.Failures, 1) === TRIES_PER_SIZE) links.set(link, Field.CeilingBytes, probeBytes - 8);
    else return;
    this.setNextProbe(link, ((this.segmentBytes(link) + links.get(link, Field.CeilingBytes) + 8) / 2) & ~7, now);
  }

  onDelivered(link: LinkId, segmentBytes: number, number: number): void {
    const { links } = this;
    if (segmentBytes < links.get(link, Field.SuspectBytes)) return;
    links.set(link, Field.SuspectBytes, 0);
    links.set(link, Field.SuspectRounds, 0);
    if (segmentBytes + Size.Cut > this.segmentBytes(link) && number > links.get(link, Field.RoundEnd)) {
      links.set(link, Field.RoundEnd, number);
    }
  }

  /** Black hole detection: repeated loss of large segments resets the size to the base. */
  onLost(link: LinkId, segmentBytes: number, number: number, nextNumber: number): void {
    const { links } = this;
    if (segmentBytes <= this.baseBytes(link) || segmentBytes > this.segmentBytes(link)) return;
    if (number < links.get(link, Field.RoundEnd)) return;
    links.set(link, Field.RoundEnd, nextNumber);
    links.set(link, Field.SuspectBytes, Math.max(segmentBytes, links.get(link, Field.SuspectBytes)));
    if (links.add(link, Field.SuspectRounds, 1) === BLACK_HOLE_ROUNDS) this.reset(link);
  }

  private setNextProbe(link: LinkId, probeBytes: number, now: number): void {
    const isOver = probeBytes <= this.segmentBytes(link);
    this.links.set(link, Field.ProbeBytes, isOver ? 0 : probeBytes);
    this.links.set(link, Field.Failures, 0);
    if (isOver) this.links.set(link, Field.SearchUs, now + SEARCH_AGAIN_US);
  }
}
