import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import { Run, type Runs } from './runs.js';

/** What one acknowledgement says about the path. One object is reused for all. */
export class RateSample {
  acknowledgedBytes = 0;
  /** Totals over the link's life: now, and when the latest acknowledged run was sent. */
  deliveredBytes = 0;
  earlierDeliveredBytes = 0;
  intervalUs = 0;
  /** The sender had run out of data, so the path may be faster than this sample. */
  isAppLimited = false;
  /** 0 if the acknowledgement gave none. */
  roundTripUs = 0;
  /** Before the acknowledgement, and after. */
  earlierInFlightBytes = 0;
  inFlightBytes = 0;
  hasLoss = false;
}

const enum Field {
  DeliveredBytes,
  DeliveredUs,
  FirstSentUs,
  /** Samples are application-limited until more than this has been delivered. */
  AppLimitedUntilBytes,
  Width,
}

/** Measures how fast each link's bytes arrive, after the IETF draft "Delivery Rate Estimation". */
export class DeliveryRate {
  private readonly links: Table<Field>;

  constructor(
    layout: Layout,
    private readonly runs: Runs,
  ) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  attach(link: LinkId): void {
    this.links.clear(link);
  }

  onAppLimited(link: LinkId, inFlightBytes: number): void {
    this.links.set(link, Field.AppLimitedUntilBytes, this.links.get(link, Field.DeliveredBytes) + inFlightBytes);
  }

  onSent(link: LinkId, run: number, inFlightBytes: number, now: number): void {
    const { links, runs } = this;
    if (inFlightBytes === 0) {
      links.set(link, Field.DeliveredUs, now);
      links.set(link, Field.FirstSentUs, now);
    }
    const deliveredBytes = links.get(link, Field.DeliveredBytes);
    runs.set(run, Run.DeliveredBytes, deliveredBytes);
    runs.set(run, Run.DeliveredUs, links.get(link, Field.DeliveredUs));
    runs.set(run, Run.FirstSentUs, links.get(link, Field.FirstSentUs));
    runs.set(run, Run.IsAppLimited, deliveredBytes <= links.get(link, Field.AppLimitedUntilBytes) ? 1 : 0);
  }

  /** For each run of an acknowledgement, oldest first. */
  onAcknowledged(link: LinkId, run: number, sample: RateSample, now: number): void {
    const { links, runs } = this;
    const cost = runs.costOf(run);
    const sentUs = runs.get(run, Run.SentUs);
    sample.acknowledgedBytes += cost;
    sample.deliveredBytes = links.add(link, Field.DeliveredBytes, cost);
    sample.earlierDeliveredBytes = runs.get(run, Run.DeliveredBytes);
    // The longer of the two, since acknowledgements that bunch up would make the path look faster than it is.
    sample.intervalUs = Math.max(sentUs - runs.get(run, Run.FirstSentUs), now - runs.get(run, Run.DeliveredUs));
    sample.isAppLimited = runs.get(run, Run.IsAppLimited) === 1;
    links.set(link, Field.DeliveredUs, now);
    links.set(link, Field.FirstSentUs, sentUs);
  }
}
