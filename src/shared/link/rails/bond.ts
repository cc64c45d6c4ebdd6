import { LinkFailure, withoutErrno } from '../link.js';
import { RetransmitQueue } from './retransmit-queue.js';
import type { Gauges } from './gauges.js';
import { Rail, type RailLink, type RailOwner } from './rail.js';
import { ReorderBuffer } from './reorder-buffer.js';

/** Bytes sent in one round, before other bonds have their turn. */
const BATCH_BYTES = 512 * 1024;
/** A rail with room is passed over if a full one would still deliver this much sooner. */
const MAX_LAG_MS = 20;

export interface BondContext {
  /** The memory that holds the retransmit queue's fragments. */
  readonly poolBytes: Uint8Array;
  readonly gauges: Gauges;
  readonly nowMs: () => number;
  /** Asks for a call of `transmit`, and for the reorder buffer to be read. */
  readonly wake: () => void;
}

/**
 * Makes one reliable, ordered link out of several rails (multipath). It schedules each stripe on the rail that would
 * deliver it first, and fails over when a rail stalls. It lasts as long as any rail does.
 */
export class Bond implements RailOwner {
  readonly retransmitQueue = new RetransmitQueue();
  readonly reorder = new ReorderBuffer();
  readonly gauges: Gauges;
  readonly nowMs: () => number;
  readonly wake: () => void;
  /** Why the bond has failed. Once it is set, nothing more arrives. */
  failure = LinkFailure.None;
  private readonly poolBytes: Uint8Array;
  private rails: readonly Rail[] = [];
  private isFinishing = false;
  private hasSentFin = false;
  /** The last `reorder.delivered` that was acknowledged on all rails. */
  private ackedDelivered = 0;

  constructor({ poolBytes, gauges, nowMs, wake }: BondContext) {
    this.poolBytes = poolBytes;
    this.gauges = gauges;
    this.nowMs = nowMs;
    this.wake = wake;
  }

  /** Whether it needs `tick`. */
  get isBusy(): boolean {
    const { retransmitQueue, reorder, rails } = this;
    return !retransmitQueue.isEmpty || reorder.delivered > this.ackedDelivered || rails.some((rail) => rail.isBusy);
  }

  get bdpBytes(): number {
    return this.rails.reduce((sum, { estimator }) => sum + estimator.bdpBytes, 0);
  }

  /** Replaces any rail of that index, which the peer has then given up. */
  addRail(index: number, link: RailLink): void {
    const old = this.rails.find((rail) => rail.index === index);
    if (old) this.remove(old);
    this.rails = [...this.rails, new Rail(this, index, link)].sort((a, b) => a.index - b.index);
    this.wake();
  }

  /** Has an ack sent on every rail that is not stalled. */
  acknowledge(): void {
    for (const rail of this.rails) if (!rail.isStalled) rail.oweAck();
    this.ackedDelivered = this.reorder.delivered;
  }

  /** Sends Fin once the peer has acknowledged everything. */
  finish(): void {
    this.isFinishing = true;
    this.wake();
  }

  close(): void {
    for (const rail of this.rails) {
      // On every rail, since one whose cable is cut would not show the peer that this side has hung up.
      rail.sendFin();
      this.remove(rail);
    }
  }

  /** `listenedMs` is the time since the last tick in which this thread could have heard from the peer. */
  tick(listenedMs: number): void {
    for (const rail of this.rails) rail.tick(listenedMs);
    if (this.reorder.delivered > this.ackedDelivered) this.acknowledge();
    this.wake();
  }

  /** False if there is more to send. */
  transmit(): boolean {
    const { rails, retransmitQueue } = this;
    for (const rail of rails) if (rails.some((other) => rail.lagsBehind(other))) rail.requeueInFlight();
    const pingMs = retransmitQueue.isEmpty ? -Infinity : this.nowMs();
    this.hasSentFin ||= this.isFinishing && retransmitQueue.isEmpty;
    for (const rail of rails) {
      rail.pingIfDue(pingMs);
      rail.sendAck();
      if (this.hasSentFin) rail.sendFin();
    }
    for (let sentBytes = 0; sentBytes < BATCH_BYTES;) {
      const next = retransmitQueue.next();
      const rail = next && this.soonestFor(next.length);
      if (!rail) return true;
      const { length } = next;
      rail.send(next, this.poolBytes);
      sentBytes += length - next.length;
    }
    return false;
  }

  onFin(): void {
    this.end(LinkFailure.HungUp);
  }

  onRailLost(rail: Rail, failure: LinkFailure): void {
    this.remove(rail);
    const followsFin = this.hasSentFin && withoutErrno(failure) === LinkFailure.HungUp;
    if (this.rails.length === 0 || failure === LinkFailure.Malformed || followsFin) this.end(failure);
    this.wake();
  }

  private soonestFor(byteCount: number): Rail | undefined {
    let best: Rail | undefined;
    let bestMs = Infinity;
    for (const rail of this.rails) {
      if (rail.isStalled) continue;
      const { estimator, isFull } = rail;
      const delayMs = estimator.delayMs(rail.inFlightBytes + Math.min(byteCount, estimator.stripeBytes));
      const rankMs = isFull ? delayMs + MAX_LAG_MS : delayMs;
      if (rankMs >= bestMs) continue;
      best = isFull ? undefined : rail;
      bestMs = rankMs;
    }
    return best;
  }

  private remove(rail: Rail): void {
    this.rails = this.rails.filter((other) => other !== rail);
    rail.requeueInFlight();
    rail.close();
  }

  private end(failure: LinkFailure): void {
    this.failure ||= failure;
    this.close();
  }
}
