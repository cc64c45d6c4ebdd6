import { IndexSet } from '../memory/index-set.js';
import type { Layout } from '../memory/layout.js';
import { Records } from '../memory/records.js';
import { type LinkId, MAX_LINKS } from './link.js';
import { elapsedUs } from './time.js';

/** Each side says in the handshake how long a silence it will bear. */
export interface Patience {
  readonly ownMs: number;
  readonly peerMs: number;
  /** Until the peer is first heard. Without it, only the handshake's deadline applies. */
  readonly firstMs?: number;
}

export interface HeartbeatActions {
  pulseDue(link: LinkId): void;
  fellSilent(link: LinkId, wasEverHeard: boolean): void;
}

const PULSES_PER_TIMEOUT = 4;
/** A shard with thousands of links beats more slowly, towards this rate, as long as the peer is left this slack. */
const MOST_PULSES_PER_SECOND = 500;
const LEAST_SLACK_MS = 2500;
const SWEEPS_PER_TIMEOUT = 8;
const SHORTEST_PERIOD_MS = 2;
const LONGEST_PERIOD_MS = 100;

const enum Field {
  TimeoutMs,
  FirstTimeoutMs,
  PulseEveryMs,
  RarestPulseMs,
  WantedPeriodMs,
  SincePulseMs,
  Hearing,
  SilentMs,
}

const enum Hearing {
  /** The peer may not have attached its end yet. */
  Never,
  SinceLastSweep,
  Earlier,
}

const enum Word {
  PeriodMs,
  LastSweepUs,
}

/** Decides when each link owes its peer a sign of life, and when a peer has been silent for too long. */
export class Heartbeat {
  private readonly links: IndexSet;
  private readonly records: Records<Field>;
  private readonly words: Int32Array;

  constructor(layout: Layout) {
    this.links = new IndexSet(layout, MAX_LINKS);
    this.records = new Records(layout, MAX_LINKS);
    this.words = layout.words(2);
  }

  /** How often `sweep` must be called; Infinity without links. */
  get periodMs(): number {
    return this.links.size === 0 ? Infinity : this.words[Word.PeriodMs];
  }

  add(link: LinkId, { ownMs, peerMs, firstMs = 0 }: Patience): void {
    const wantedMs = Math.max(Math.min(ownMs, peerMs) / SWEEPS_PER_TIMEOUT, SHORTEST_PERIOD_MS);
    this.words[Word.PeriodMs] = Math.min(this.periodMs, wantedMs, LONGEST_PERIOD_MS);
    this.records.clear(link);
    this.records.set(link, Field.WantedPeriodMs, wantedMs);
    this.records.set(link, Field.TimeoutMs, ownMs);
    this.records.set(link, Field.FirstTimeoutMs, firstMs);
    this.records.set(link, Field.PulseEveryMs, peerMs / PULSES_PER_TIMEOUT);
    this.records.set(link, Field.RarestPulseMs, Math.max(peerMs - LEAST_SLACK_MS, 0));
    this.links.add(link);
  }

  remove(link: LinkId): void {
    this.links.delete(link);
  }

  heard(link: LinkId): void {
    this.records.set(link, Field.Hearing, Hearing.SinceLastSweep);
  }

  /** Something has left that the peer will take for a sign of life. */
  spoke(link: LinkId): void {
    this.records.set(link, Field.SincePulseMs, 0);
  }

  /** May be called at any rate. */
  sweep(now: number, actions: HeartbeatActions): void {
    const { links, records, words } = this;
    const periodMs = words[Word.PeriodMs];
    const passedUs = elapsedUs(now, words[Word.LastSweepUs]);
    // Half a period, so that a timer that fires a little early still sweeps.
    if (passedUs < periodMs * 500) return;
    const passedMs = Math.floor(passedUs / 1000);
    words[Word.LastSweepUs] = now - (passedUs % 1000);
    // Time in which this process itself did not run is not held against its peers.
    const listenedMs = Math.min(passedMs, 2 * periodMs);
    const crowdedEveryMs = (1000 * links.size) / MOST_PULSES_PER_SECOND;

    let nextPeriodMs = LONGEST_PERIOD_MS;
    for (let position = links.size - 1; position >= 0; position--) {
      const link = links.at(position);
      const wasEverHeard = records.get(link, Field.Hearing) !== Hearing.Never;
      const timeoutMs = records.get(link, wasEverHeard ? Field.TimeoutMs : Field.FirstTimeoutMs);
      if (timeoutMs > 0 && this.silenceOf(link, listenedMs) >= timeoutMs) {
        actions.fellSilent(link, wasEverHeard);
        continue;
      }
      nextPeriodMs = Math.min(nextPeriodMs, records.get(link, Field.WantedPeriodMs));
      const sincePulseMs = records.get(link, Field.SincePulseMs) + passedMs;
      const slowedMs = Math.min(crowdedEveryMs, records.get(link, Field.RarestPulseMs));
      const due = sincePulseMs >= Math.max(records.get(link, Field.PulseEveryMs), slowedMs);
      records.set(link, Field.SincePulseMs, due ? 0 : sincePulseMs);
      if (due) actions.pulseDue(link);
    }
    words[Word.PeriodMs] = nextPeriodMs;
  }

  private silenceOf(link: LinkId, listenedMs: number): number {
    const hearing: Hearing = this.records.get(link, Field.Hearing);
    const silentMs = hearing === Hearing.SinceLastSweep ? 0 : this.records.get(link, Field.SilentMs) + listenedMs;
    if (hearing === Hearing.SinceLastSweep) this.records.set(link, Field.Hearing, Hearing.Earlier);
    this.records.set(link, Field.SilentMs, silentMs);
    return silentMs;
  }
}
