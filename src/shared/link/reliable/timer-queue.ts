import { IndexSet } from '../../memory/index-set.js';
import type { Layout } from '../../memory/layout.js';
import { type LinkId, MAX_LINKS } from '../link.js';

/** Two threads' readings of the clock are never this far out of order. */
const MAX_STEP_BACK_US = 1_000_000;

const enum Value {
  NowUs,
  LastReading,
  /** No sleeping link is due before this. */
  EarliestUs,
}

/**
 * Keeps the time and one deadline for each link, and says which links are due. An idle link costs nothing. A deadline
 * is the earliest of the link's pacing, delayed ack and retransmission timers: see `ReliableLinks.serve`.
 */
export class TimerQueue {
  readonly ready: IndexSet;
  private readonly sleeping: IndexSet;
  private readonly dueUs: Float64Array;
  private readonly values: Float64Array;

  constructor(layout: Layout) {
    this.ready = new IndexSet(layout, MAX_LINKS);
    this.sleeping = new IndexSet(layout, MAX_LINKS);
    this.dueUs = layout.doubles(MAX_LINKS);
    this.values = layout.doubles(3);
  }

  /** Turns a reading of the wrapping clock into a time that never goes back. */
  advance(reading: number): number {
    const { values } = this;
    const stepUs = (reading - values[Value.LastReading]) | 0;
    if (stepUs > 0 || stepUs < -MAX_STEP_BACK_US) {
      values[Value.LastReading] = reading;
      values[Value.NowUs] += stepUs >>> 0;
    }
    return values[Value.NowUs];
  }

  /** When some link may be due: 0 if one is ready, Infinity if none waits for a time. */
  get earliestUs(): number {
    if (this.ready.size > 0) return 0;
    return this.sleeping.size === 0 ? Infinity : this.values[Value.EarliestUs];
  }

  /** Takes a link out of `ready` until then. */
  sleepUntil(link: LinkId, dueUs: number): void {
    const { sleeping, values } = this;
    this.remove(link);
    if (dueUs === Infinity) return;
    values[Value.EarliestUs] = sleeping.size === 0 ? dueUs : Math.min(values[Value.EarliestUs], dueUs);
    this.dueUs[link] = dueUs;
    sleeping.add(link);
  }

  remove(link: LinkId): void {
    this.ready.delete(link);
    this.sleeping.delete(link);
  }

  wake(now: number): void {
    const { sleeping, values } = this;
    if (sleeping.size === 0 || now < values[Value.EarliestUs]) return;
    let earliestUs = Infinity;
    for (let position = sleeping.size - 1; position >= 0; position--) {
      const link = sleeping.at(position);
      if (this.dueUs[link] > now) {
        earliestUs = Math.min(earliestUs, this.dueUs[link]);
      } else {
        sleeping.delete(link);
        this.ready.add(link);
      }
    }
    values[Value.EarliestUs] = earliestUs;
  }
}
