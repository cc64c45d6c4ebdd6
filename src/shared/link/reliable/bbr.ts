/*
 * Congestion control after BBR (Cardwell et al., ACM Queue 14(5), and the IETF draft). It paces at the highest rate
 * of delivery that it has lately seen, and keeps about two round trips of that in flight. Loss alone does not slow it.
 * Rates are in bytes per microsecond.
 */
import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { type LinkId, MAX_LINKS } from '../link.js';
import type { RateSample } from './delivery-rate.js';
import type { PathMtu } from './path-mtu.js';
import type { RoundTrips } from './round-trip.js';

const STARTUP_GAIN = 2.885;
const WINDOW_GAIN = 2;
const CYCLE_GAINS = [1.25, 0.75, 1, 1, 1, 1, 1, 1];
const INITIAL_WINDOW_BYTES = 20 * 1024;
const MIN_SEGMENTS = 4;
const MAX_WINDOW_BYTES = 32 * 1024 * 1024;
/** Less than this in flight may be one burst of a sender that is otherwise idle. */
const MIN_OVERFILL_BYTES = 1024 * 1024;

/**
 * The send quantum, in time at the pacing rate. It leaves as one burst, since a thread cannot wake for each segment.
 */
const QUANTUM_US = 500;
export const MAX_QUANTUM_BYTES = 256 * 1024;

/** Maxima are kept for two epochs. An epoch lasts long enough that a thread's pause does not pass for a slow path. */
const EPOCH_ROUNDS = 5;
const MIN_EPOCH_US = 50_000;
const MIN_PHASE_US = 2 * QUANTUM_US;
const MIN_RTT_LIFE_US = 10_000_000;
const PROBE_RTT_US = 200_000;

const enum Mode {
  Startup,
  Drain,
  ProbeBandwidth,
}

const enum Field {
  Mode,
  WindowBytes,
  PacingRate,
  NextSendUs,

  RoundEndBytes,
  RoundPeakBytes,
  EpochRounds,
  EpochUs,
  Bandwidth,
  EarlierBandwidth,
  /** Ack aggregation (BBR's extra_acked): the bytes acknowledged in one burst beyond what the bandwidth explains. */
  BurstBytes,
  EarlierBurstBytes,
  BurstStartUs,
  BurstAcknowledgedBytes,

  MinRttUs,
  MinRttSeenUs,
  /** Not 0 during ProbeRTT, which holds the window low to measure the round trip without this link's own queue. */
  ProbeRttEndUs,

  FullBandwidth,
  FullBandwidthRounds,
  Phase,
  PhaseUs,
  Width,
}

/** Each link's congestion window and pacing rate. */
export class Bbr {
  private readonly links: Table<Field>;

  constructor(
    layout: Layout,
    private readonly roundTrips: RoundTrips,
    private readonly mtu: PathMtu,
  ) {
    this.links = new Table(layout, MAX_LINKS, Field.Width);
  }

  attach(link: LinkId): void {
    this.links.clear(link);
    this.links.set(link, Field.WindowBytes, INITIAL_WINDOW_BYTES);
    this.links.set(link, Field.MinRttUs, Infinity);
    this.setPacingRate(link);
  }

  windowBytes(link: LinkId): number {
    const { links } = this;
    const windowBytes = links.get(link, Field.ProbeRttEndUs)
      ? this.bdpBytes(link) / 2 + this.quantumBytes(link)
      : links.get(link, Field.WindowBytes);
    return Math.max(windowBytes, MIN_SEGMENTS * this.mtu.segmentBytes(link));
  }

  /** The bandwidth-delay product: what the path holds without a queue. */
  bdpBytes(link: LinkId): number {
    const bandwidth = this.bandwidth(link);
    return bandwidth === 0 ? INITIAL_WINDOW_BYTES : bandwidth * this.links.get(link, Field.MinRttUs);
  }

  quantumBytes(link: LinkId): number {
    const paced = Math.min(this.links.get(link, Field.PacingRate) * QUANTUM_US, MAX_QUANTUM_BYTES);
    return Math.max(paced, 2 * this.mtu.segmentBytes(link));
  }

  nextSendUs(link: LinkId): number {
    return this.links.get(link, Field.NextSendUs);
  }

  /** A sender that wakes late may catch up by one quantum. */
  onSent(link: LinkId, byteCount: number, now: number): void {
    const from = Math.max(this.nextSendUs(link), now - QUANTUM_US);
    this.links.set(link, Field.NextSendUs, from + byteCount / this.links.get(link, Field.PacingRate));
  }

  onAcknowledged(link: LinkId, sample: RateSample, now: number): void {
    const { links } = this;
    this.measureRoundTrip(link, sample, now);
    const endsLimitedRound = this.endsPathLimitedRound(link, sample);
    if (endsLimitedRound) this.advanceEpoch(link, now);
    this.measureBandwidth(link, sample);
    this.measureBurst(link, sample, now);

    const mode: Mode = links.get(link, Field.Mode);
    if (mode === Mode.Startup && endsLimitedRound) this.checkStartupDone(link);
    else if (mode === Mode.Drain) this.checkDrainDone(link, sample, now);
    else if (mode === Mode.ProbeBandwidth) this.advancePhase(link, sample, now);
    this.setPacingRate(link);
    this.setWindow(link, sample);
  }

  private bandwidth(link: LinkId): number {
    return Math.max(this.links.get(link, Field.Bandwidth), this.links.get(link, Field.EarlierBandwidth));
  }

  /** True when a round ends in which the path was the limit. An application-limited sender may still have filled it. */
  private endsPathLimitedRound(link: LinkId, sample: RateSample): boolean {
    const { links } = this;
    const peakBytes = Math.max(links.get(link, Field.RoundPeakBytes), sample.earlierInFlightBytes);
    const endsRound = sample.earlierDeliveredBytes >= links.get(link, Field.RoundEndBytes);
    links.set(link, Field.RoundPeakBytes, endsRound ? 0 : peakBytes);
    if (!endsRound) return false;
    links.set(link, Field.RoundEndBytes, sample.deliveredBytes);
    if (links.get(link, Field.ProbeRttEndUs) > 0) return false;
    return !sample.isAppLimited || peakBytes >= Math.max(1.5 * this.bdpBytes(link), MIN_OVERFILL_BYTES);
  }

  private measureRoundTrip(link: LinkId, { roundTripUs, isAppLimited }: RateSample, now: number): void {
    const { links } = this;
    if (now >= links.get(link, Field.ProbeRttEndUs)) links.set(link, Field.ProbeRttEndUs, 0);
    if (roundTripUs === 0) return;
    const minRttUs = links.get(link, Field.MinRttUs);
    if (roundTripUs > minRttUs) {
      if (now - links.get(link, Field.MinRttSeenUs) < MIN_RTT_LIFE_US) return;
      if (!isAppLimited) links.set(link, Field.ProbeRttEndUs, now + PROBE_RTT_US + 2 * roundTripUs);
    }
    links.set(link, Field.MinRttUs, roundTripUs);
    links.set(link, Field.MinRttSeenUs, now);
  }

  private advanceEpoch(link: LinkId, now: number): void {
    const { links } = this;
    if (links.add(link, Field.EpochRounds, 1) < EPOCH_ROUNDS) return;
    if (now - links.get(link, Field.EpochUs) < MIN_EPOCH_US) return;
    links.set(link, Field.EarlierBandwidth, links.get(link, Field.Bandwidth));
    links.set(link, Field.EarlierBurstBytes, links.get(link, Field.BurstBytes));
    links.set(link, Field.Bandwidth, 0);
    links.set(link, Field.BurstBytes, 0);
    links.set(link, Field.EpochRounds, 0);
    links.set(link, Field.EpochUs, now);
  }

  private measureBandwidth(link: LinkId, sample: RateSample): void {
    const intervalUs = Math.max(sample.intervalUs, this.links.get(link, Field.MinRttUs));
    const rate = (sample.deliveredBytes - sample.earlierDeliveredBytes) / intervalUs;
    if (rate > this.links.get(link, Field.Bandwidth)) this.links.set(link, Field.Bandwidth, rate);
  }

  /** A receiver that runs in bursts acknowledges in bursts, and the window has to last from one to the next. */
  private measureBurst(link: LinkId, { acknowledgedBytes }: RateSample, now: number): void {
    const { links } = this;
    let expectedBytes = this.bandwidth(link) * (now - links.get(link, Field.BurstStartUs));
    if (links.get(link, Field.BurstAcknowledgedBytes) <= expectedBytes) {
      links.set(link, Field.BurstStartUs, now);
      links.set(link, Field.BurstAcknowledgedBytes, 0);
      expectedBytes = 0;
    }
    const excessBytes = links.add(link, Field.BurstAcknowledgedBytes, acknowledgedBytes) - expectedBytes;
    const burstBytes = Math.min(excessBytes, links.get(link, Field.WindowBytes));
    if (burstBytes > links.get(link, Field.BurstBytes)) links.set(link, Field.BurstBytes, burstBytes);
  }

  /** Startup ends when the bandwidth has not grown by a quarter in three rounds. */
  private checkStartupDone(link: LinkId): void {
    const { links } = this;
    if (this.bandwidth(link) >= 1.25 * links.get(link, Field.FullBandwidth)) {
      links.set(link, Field.FullBandwidth, this.bandwidth(link));
      links.set(link, Field.FullBandwidthRounds, 0);
    } else if (links.add(link, Field.FullBandwidthRounds, 1) === 3) {
      links.set(link, Field.Mode, Mode.Drain);
    }
  }

  private checkDrainDone(link: LinkId, { inFlightBytes }: RateSample, now: number): void {
    if (inFlightBytes > this.targetBytes(link, 1)) return;
    this.links.set(link, Field.Mode, Mode.ProbeBandwidth);
    // A varying first phase, so that links that began together do not probe together.
    this.links.set(link, Field.Phase, 2 + (Math.floor(now) % (CYCLE_GAINS.length - 2)));
    this.links.set(link, Field.PhaseUs, now);
  }

  private advancePhase(link: LinkId, { earlierInFlightBytes, hasLoss, isAppLimited }: RateSample, now: number): void {
    const { links } = this;
    const phase = links.get(link, Field.Phase);
    const gain = CYCLE_GAINS[phase];
    let isOver = now - links.get(link, Field.PhaseUs) > Math.max(links.get(link, Field.MinRttUs), MIN_PHASE_US);
    if (gain > 1) isOver &&= hasLoss || isAppLimited || earlierInFlightBytes >= gain * this.bdpBytes(link);
    if (gain < 1) isOver ||= earlierInFlightBytes <= this.bdpBytes(link);
    if (!isOver) return;
    links.set(link, Field.Phase, (phase + 1) % CYCLE_GAINS.length);
    links.set(link, Field.PhaseUs, now);
  }

  private setPacingRate(link: LinkId): void {
    const { links } = this;
    const mode: Mode = links.get(link, Field.Mode);
    let gain = CYCLE_GAINS[links.get(link, Field.Phase)];
    if (mode !== Mode.ProbeBandwidth) gain = mode === Mode.Startup ? STARTUP_GAIN : 1 / STARTUP_GAIN;
    const minBytes = mode === Mode.Startup ? INITIAL_WINDOW_BYTES : MIN_SEGMENTS * this.mtu.segmentBytes(link);
    links.set(
      link,
      Field.PacingRate,
      gain * Math.max(this.bandwidth(link), minBytes / this.roundTrips.smoothedUs(link)),
    );
  }

  private setWindow(link: LinkId, { acknowledgedBytes }: RateSample): void {
    const { links } = this;
    const isStarting = links.get(link, Field.Mode) === Mode.Startup;
    const burstBytes = Math.max(links.get(link, Field.BurstBytes), links.get(link, Field.EarlierBurstBytes));
    const targetBytes = this.targetBytes(link, isStarting ? STARTUP_GAIN : WINDOW_GAIN) + burstBytes;
    const windowBytes = links.get(link, Field.WindowBytes);
    const grownBytes = Math.min(windowBytes + acknowledgedBytes, targetBytes, MAX_WINDOW_BYTES);
    links.set(link, Field.WindowBytes, isStarting ? Math.max(windowBytes, grownBytes) : grownBytes);
  }

  /** With a quantum each for the sender, the path and the receiver to work on. */
  private targetBytes(link: LinkId, gain: number): number {
    return gain * this.bdpBytes(link) + 3 * this.quantumBytes(link);
  }
}
