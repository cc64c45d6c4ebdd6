import { IndexSet } from '../memory/index-set.js';
import type { Layout } from '../memory/layout.js';
import { LineTable } from '../memory/line-table.js';
import { type LinkId, MAX_LINKS } from './link.js';
import { elapsedUs } from './time.js';

/** Each side says in the handshake how long a silence it will bear. */
export interface Timeouts {
  readonly ownMs: number;
  readonly peerMs: number;
  /** Until the peer is first heard. Without it, only the handshake's deadline applies. */
  readonly firstMs?: number;
  /** From 1. A **bundle** is the links between the same two shards by the same addresses, as both sides count them. */
  readonly bundle?: number;
}

export interface HeartbeatActions {
  heartbeatDue(link: LinkId): void;
  fellSilent(link: LinkId, wasEverHeard: boolean): void;
}

const HEARTBEATS_PER_TIMEOUT = 4;
/** A shard with thousands of links beats more slowly, towards this rate, as long as the peer is left this slack. */
const MAX_HEARTBEATS_PER_SECOND = 500;
const MIN_SLACK_MS = 2500;
/**
 * In a large bundle a few links beat for all, and the others only once in some timeouts, in case their own path fails.
 * A side bears that from a smaller bundle, and for longer, than it does so itself: the two never count at one instant.
 */
const RESTING_BUNDLE = 512;
const RESTING_TIMEOUTS = 3;
const SHELTERING_BUNDLE = 128;
const SHELTERED_TIMEOUTS = 4;
const HEARTBEATS_PER_BUNDLE = 8;
const SWEEPS_PER_TIMEOUT = 8;
const MIN_PERIOD_MS = 2;
const MAX_PERIOD_MS = 100;

const enum Field {
  TimeoutMs,
  FirstTimeoutMs,
  HeartbeatEveryMs,
  RarestHeartbeatMs,
  WantedPeriodMs,
  SinceHeartbeatMs,
  Hearing,
  SilentMs,
  Bundle,
  /** Its bundle has been large since it was last heard. */
  IsSheltered,
}

const enum BundleField {
  Size,
  /** By `Word.ListenedMs`. */
  HeardMs,
  /** By `Word.PassedMs`. */
  SentMs,
  OwedHeartbeats,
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
  /** A clock that wraps, and stands while this process does. */
  ListenedMs,
  /** One that does not stand. */
  PassedMs,
}

/** Decides when each link owes its peer a sign of life, and when a peer has been silent for too long. */
export class HeartbeatMonitor {
  private readonly links: IndexSet;
  private readonly records: LineTable<Field>;
  private readonly bundles: LineTable<BundleField>;
  private readonly words: Int32Array;

  constructor(layout: Layout) {
    this.links = new IndexSet(layout, MAX_LINKS);
    this.records = new LineTable(layout, MAX_LINKS);
    this.words = layout.words(4);
    this.bundles = new LineTable(layout, MAX_LINKS + 1);
  }

  /** How often `sweep` must be called; Infinity without links. */
  get periodMs(): number {
    return this.links.size === 0 ? Infinity : this.words[Word.PeriodMs];
  }

  add(link: LinkId, { ownMs, peerMs, firstMs = 0, bundle = 0 }: Timeouts): void {
    const wantedMs = Math.max(Math.min(ownMs, peerMs) / SWEEPS_PER_TIMEOUT, MIN_PERIOD_MS);
    this.words[Word.PeriodMs] = Math.min(this.periodMs, wantedMs, MAX_PERIOD_MS);
    this.records.clear(link);
    this.records.set(link, Field.WantedPeriodMs, wantedMs);
    this.records.set(link, Field.TimeoutMs, ownMs);
    this.records.set(link, Field.FirstTimeoutMs, firstMs);
    this.records.set(link, Field.HeartbeatEveryMs, peerMs / HEARTBEATS_PER_TIMEOUT);
    this.records.set(link, Field.RarestHeartbeatMs, Math.max(peerMs - MIN_SLACK_MS, 0));
    this.records.set(link, Field.Bundle, bundle);
    this.links.add(link);
    if (bundle === 0) return;
    const size = this.bundles.get(bundle, BundleField.Size);
    if (size === 0) this.bundles.set(bundle, BundleField.SentMs, this.words[Word.PassedMs]);
    this.bundles.set(bundle, BundleField.HeardMs, this.words[Word.ListenedMs]);
    this.bundles.set(bundle, BundleField.Size, size + 1);
  }

  remove(link: LinkId): void {
    const bundle = this.links.has(link) ? this.records.get(link, Field.Bundle) : 0;
    if (bundle > 0) this.bundles.set(bundle, BundleField.Size, this.bundles.get(bundle, BundleField.Size) - 1);
    this.links.delete(link);
  }

  heard(link: LinkId): void {
    this.records.set(link, Field.Hearing, Hearing.SinceLastSweep);
  }

  /** Something has left that the peer will take for a sign of life. */
  spoke(link: LinkId): void {
    this.records.set(link, Field.SinceHeartbeatMs, 0);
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
    const crowdedEveryMs = (1000 * links.size) / MAX_HEARTBEATS_PER_SECOND;
    words[Word.ListenedMs] += listenedMs;
    words[Word.PassedMs] += passedMs;

    let nextPeriodMs = MAX_PERIOD_MS;
    for (let position = links.size - 1; position >= 0; position--) {
      const link = links.at(position);
      const wasEverHeard = records.get(link, Field.Hearing) !== Hearing.Never;
      const timeoutMs = records.get(link, wasEverHeard ? Field.TimeoutMs : Field.FirstTimeoutMs);
      if (timeoutMs > 0 && this.hasFallenSilent(link, listenedMs, timeoutMs)) {
        actions.fellSilent(link, wasEverHeard);
        continue;
      }
      nextPeriodMs = Math.min(nextPeriodMs, records.get(link, Field.WantedPeriodMs));
      const sinceHeartbeatMs = records.get(link, Field.SinceHeartbeatMs) + passedMs;
      const due = this.isHeartbeatDue(link, sinceHeartbeatMs, crowdedEveryMs);
      records.set(link, Field.SinceHeartbeatMs, due ? 0 : sinceHeartbeatMs);
      if (due) actions.heartbeatDue(link);
    }
    words[Word.PeriodMs] = nextPeriodMs;
  }

  private hasFallenSilent(link: LinkId, listenedMs: number, timeoutMs: number): boolean {
    const { records, bundles } = this;
    const hearing: Hearing = records.get(link, Field.Hearing);
    const bundle = records.get(link, Field.Bundle);
    const isLarge = bundles.get(bundle, BundleField.Size) >= SHELTERING_BUNDLE;
    if (hearing === Hearing.SinceLastSweep) {
      records.set(link, Field.Hearing, Hearing.Earlier);
      records.set(link, Field.SilentMs, 0);
      records.set(link, Field.IsSheltered, Number(isLarge));
      bundles.set(bundle, BundleField.HeardMs, this.words[Word.ListenedMs]);
      return false;
    }
    if (isLarge && hearing === Hearing.Earlier) records.set(link, Field.IsSheltered, 1);
    const silentMs = records.get(link, Field.SilentMs) + listenedMs;
    records.set(link, Field.SilentMs, silentMs);
    if (silentMs < timeoutMs) return false;
    const isVouchedFor =
      records.get(link, Field.IsSheltered) && this.since(bundle, BundleField.HeardMs, Word.ListenedMs) < timeoutMs;
    return !isVouchedFor || silentMs >= SHELTERED_TIMEOUTS * timeoutMs;
  }

  private isHeartbeatDue(link: LinkId, sinceHeartbeatMs: number, crowdedEveryMs: number): boolean {
    const { records, bundles } = this;
    const everyMs = records.get(link, Field.HeartbeatEveryMs);
    if (sinceHeartbeatMs < everyMs) return false;
    const bundle = records.get(link, Field.Bundle);
    if (bundles.get(bundle, BundleField.Size) < RESTING_BUNDLE)
      return sinceHeartbeatMs >= Math.min(crowdedEveryMs, records.get(link, Field.RarestHeartbeatMs));
    if (this.since(bundle, BundleField.SentMs, Word.PassedMs) >= everyMs) {
      bundles.set(bundle, BundleField.SentMs, this.words[Word.PassedMs]);
      bundles.set(bundle, BundleField.OwedHeartbeats, HEARTBEATS_PER_BUNDLE);
    }
    // The peer may not have that link yet, so a pulse on it would vouch for nothing.
    if (records.get(link, Field.Hearing) === Hearing.Never) return true;
    const owed = bundles.get(bundle, BundleField.OwedHeartbeats);
    if (owed > 0) bundles.set(bundle, BundleField.OwedHeartbeats, owed - 1);
    return owed > 0 || sinceHeartbeatMs >= RESTING_TIMEOUTS * HEARTBEATS_PER_TIMEOUT * everyMs;
  }

  private since(bundle: number, field: BundleField, clock: Word): number {
    return (this.words[clock] - this.bundles.get(bundle, field)) >>> 0;
  }
}
