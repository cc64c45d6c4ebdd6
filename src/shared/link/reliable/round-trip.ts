import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { ACK_DELAY_US } from './ack-tracker.js';

const INITIAL_RTT_US = 10_000;
const MAX_SAMPLE_US = 60_000_000;
/** About what waking a thread takes. */
const GRANULARITY_US = 150;

const enum Field {
  /** 0 before the first sample. */
  LatestUs,
  SmoothedUs,
  VariationUs,
  Width,
}

/** Each link's round-trip time (RTT), estimated as in RFC 6298, and the probe timeout that follows from it. */
export class RoundTrips {
  private readonly links: Table<Field>;

  constructor(layout: Layout) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  attach(link: LinkId): void {
    this.links.set(link, Field.LatestUs, 0);
    this.links.set(link, Field.SmoothedUs, INITIAL_RTT_US);
    this.links.set(link, Field.VariationUs, INITIAL_RTT_US / 2);
  }

  /** False if the sample is implausible, and then it is ignored. */
  addSample(link: LinkId, sampleUs: number): boolean {
    if (sampleUs <= 0 || sampleUs > MAX_SAMPLE_US) return false;
    const { links } = this;
    const errorUs = sampleUs - this.smoothedUs(link);
    if (this.latestUs(link) === 0) {
      links.set(link, Field.SmoothedUs, sampleUs);
      links.set(link, Field.VariationUs, sampleUs / 2);
    } else {
      links.add(link, Field.SmoothedUs, errorUs / 8);
      links.add(link, Field.VariationUs, (Math.abs(errorUs) - links.get(link, Field.VariationUs)) / 4);
    }
    links.set(link, Field.LatestUs, sampleUs);
    return true;
  }

  latestUs(link: LinkId): number {
    return this.links.get(link, Field.LatestUs);
  }

  smoothedUs(link: LinkId): number {
    return this.links.get(link, Field.SmoothedUs);
  }

  /** The probe timeout (PTO) before backoff: TCP's RTO formula, plus the peer's ack delay. */
  ptoUs(link: LinkId): number {
    const marginUs = Math.max(4 * this.links.get(link, Field.VariationUs), GRANULARITY_US);
    return this.smoothedUs(link) + marginUs + ACK_DELAY_US;
  }
}
