import type { Layout } from '../../memory/layout.js';
import { NONE, Table } from '../../memory/table.js';
import { type Acknowledgement, MAX_RANGES, unwrap } from '../../wire/segment.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { Ranges } from './ranges.js';

/** The delayed ack: how long an acknowledgement waits to be piggybacked on a data segment. */
export const ACK_DELAY_US = 400;
const MAX_UNACKNOWLEDGED = 128;

/**
 * Positions cannot wrap within this many segments, so the bytes of one that is no further behind are never taken for
 * later ones.
 */
const MAX_BEHIND = 2 ** 15;
const MAX_AHEAD = 2 ** 24;
/** Older numbers are left out of an ack: the peer would unwrap them as numbers that it has yet to send. */
const MAX_ACKED_BEHIND = 2 ** 30;

const enum Field {
  /** The highest number seen, with its segment's timestamp and the time at which it arrived. */
  Highest,
  Stamp,
  ArrivedUs,
  Unacknowledged,
  DueUs,
  Width,
}

/** Records which segment numbers each link has received, and decides when to acknowledge them (selective acks). */
export class AckTracker {
  private readonly links: Table<Field>;
  private readonly ranges: Ranges;

  constructor(layout: Layout) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
    this.ranges = new Ranges(layout, MAX_LINKS * MAX_RANGES + 2);
  }

  attach(link: LinkId, firstNumber: number): void {
    this.links.clear(link);
    this.links.set(link, Field.Highest, firstNumber - 1);
    this.links.set(link, Field.DueUs, Infinity);
  }

  detach(link: LinkId): void {
    this.ranges.clear(link);
  }

  /** Infinity if no ack is owed. */
  dueUs(link: LinkId): number {
    return this.links.get(link, Field.DueUs);
  }

  /** Unwraps a segment's number. Returns -1 if it is out of the window. */
  admit(link: LinkId, wrapped: number): number {
    const highest = this.links.get(link, Field.Highest);
    const number = unwrap(wrapped, highest);
    return number > highest - MAX_BEHIND && number < highest + MAX_AHEAD ? number : -1;
  }

  /** For segments whose chunks have all been stored. `stamp` is that of the last. */
  add(link: LinkId, first: number, count: number, stamp: number, now: number): void {
    const { links, ranges } = this;
    const highest = links.get(link, Field.Highest);
    if (first + count - 1 > highest) {
      links.set(link, Field.Highest, first + count - 1);
      links.set(link, Field.Stamp, stamp);
      links.set(link, Field.ArrivedUs, now);
    }
    ranges.cover(link, ranges.find(link, first), first, first + count);
    if (ranges.size(link) > MAX_RANGES) ranges.delete(link, ranges.first(link));
    const acksAtOnce = links.add(link, Field.Unacknowledged, count) >= MAX_UNACKNOWLEDGED || first !== highest + 1;
    this.owe(link, acksAtOnce ? now : now + ACK_DELAY_US);
  }

  owe(link: LinkId, dueUs: number): void {
    if (dueUs < this.dueUs(link)) this.links.set(link, Field.DueUs, dueUs);
  }

  write(link: LinkId, ack: Acknowledgement, windowBytes: number, now: number): void {
    const { links, ranges } = this;
    ack.begin(links.get(link, Field.Stamp), now - links.get(link, Field.ArrivedUs), windowBytes);
    for (let range = ranges.first(link); range !== NONE; range = ranges.next(range)) {
      const start = Math.max(ranges.startOf(range), links.get(link, Field.Highest) - MAX_ACKED_BEHIND);
      if (start < ranges.endOf(range)) ack.addRange(start, ranges.endOf(range) - start);
    }
    links.set(link, Field.Unacknowledged, 0);
    links.set(link, Field.DueUs, Infinity);
  }
}
