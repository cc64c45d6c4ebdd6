import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import type { RoundTrips } from './round-trip.js';

const MIN_ALLOWANCE = 1 / 8;
const MAX_ALLOWANCE = 2;
/** Sixteen true losses halve the allowance. */
const DECAY = 0.5 ** (1 / 16);

const enum Field {
  /** The reordering window, in round trips. */
  Allowance,
  /** One segment that was declared lost, or 0. If it is acknowledged after all, the loss was spurious. */
  WatchedNumber,
  WatchedUntilUs,
  Width,
}

/** RACK's reordering window: widens when a loss turns out to be spurious, and narrows again with true losses. */
export class ReorderWindow {
  private readonly links: Table<Field>;

  constructor(
    layout: Layout,
    private readonly roundTrips: RoundTrips,
  ) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  attach(link: LinkId): void {
    this.links.clear(link);
    this.links.set(link, Field.Allowance, MIN_ALLOWANCE);
  }

  /** How long after it was sent a segment that has been overtaken counts as lost. */
  lossDelayUs(link: LinkId): number {
    const smoothedUs = this.roundTrips.smoothedUs(link);
    return this.roundTrips.latestUs(link) + smoothedUs * this.links.get(link, Field.Allowance);
  }

  onDeclaredLost(link: LinkId, number: number, now: number): void {
    const { links } = this;
    if (links.get(link, Field.WatchedNumber) !== 0) {
      if (now < links.get(link, Field.WatchedUntilUs)) return;
      links.set(link, Field.Allowance, Math.max(links.get(link, Field.Allowance) * DECAY, MIN_ALLOWANCE));
    }
    links.set(link, Field.WatchedNumber, number);
    links.set(link, Field.WatchedUntilUs, now + MAX_ALLOWANCE * this.roundTrips.smoothedUs(link));
  }

  onArrived(link: LinkId, start: number, end: number): void {
    const { links } = this;
    const watched = links.get(link, Field.WatchedNumber);
    if (watched < start || watched >= end) return;
    links.set(link, Field.WatchedNumber, 0);
    links.set(link, Field.Allowance, Math.min(2 * links.get(link, Field.Allowance), MAX_ALLOWANCE));
  }
}
