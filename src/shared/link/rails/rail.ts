import { protocolError, type ShardwireError } from '../../base/errors.js';
import { List } from '../../base/list.js';
import { type Block, copyBytes } from '../../memory/block.js';
import { HEADER_BYTES, Kind, writeHeader } from '../../wire/fragment.js';
import {
  readAck,
  type StripeAck,
  ACK_BYTES,
  AckFlag,
  stripePosition,
  stripeSubject,
  writeAck,
} from '../../wire/rail.js';
import { LinkFailure } from '../link.js';
import { Commit, type Transport, type TransportListener } from '../transport.js';
import type { RetransmitQueue, Stripe } from './retransmit-queue.js';
import { Gauge, type Gauges } from './gauges.js';
import { RailEstimator, PROMPT_ACK_BYTES } from './rail-estimator.js';
import type { ReorderBuffer } from './reorder-buffer.js';

/** While its bond sends. The answers show which rail is the quickest, and that an unused one still works. */
const ASK_EVERY_MS = 50;
/** Each stripe may hold one of the sender's fragments. */
const PROMPT_ACK_STRIPES = 16;
/** So that rails which are slow alike do not pass their stripes back and forth. */
const LAG_FACTOR = 4;

export interface RailLink extends Pick<Transport, 'listener' | 'claim' | 'commit' | 'drop'> {
  readonly loss: LinkFailure;
  readonly retransmits: number;
}

export interface RailOwner {
  readonly retransmitQueue: RetransmitQueue;
  readonly reorder: ReorderBuffer;
  readonly gauges: Gauges;
  nowMs(): number;
  /** Asks for a call of `send` or `sendAck`. */
  wake(): void;
  onFin(): void;
  onRailLost(rail: Rail, loss: LinkFailure): void;
}

/**
 * One link of a bond. The link is reliable by itself, so a count of bytes says which stripes have arrived. When that
 * count is overdue the rail is stalled: it gets no stripes until it is heard from again, and nothing is torn down.
 */
export class Rail implements TransportListener {
  readonly estimator = new RailEstimator();
  isStalled = false;
  private lacksRoom = false;

  private readonly flight = new List<Stripe>();
  private stripeCount = 0;
  private sentBytes = 0;
  private confirmedBytes = 0;
  /** Since when the rail has been under load without a receipt. */
  private loadedSinceMs: number | undefined = undefined;
  private overdueMs = 0;
  /** The sum of its ticks. */
  private listenedMs = 0;
  private askedMs = -Infinity;
  private question: 'none' | 'due' | 'timed' | 'queued' = 'none';
  private countedRetransmits = 0;

  private lastSubject = -1;
  private nextPosition = 0;
  private receivedBytes = 0;
  private untoldBytes = 0;
  private untoldStripes = 0;
  private owesAck = false;
  private owesAnswer = false;
  private hasSentFin = false;

  constructor(
    private readonly bond: RailOwner,
    readonly index: number,
    private readonly link: RailLink,
  ) {
    link.listener = this;
    bond.gauges.set(index, Gauge.Up, 1);
  }

  get flightBytes(): number {
    return this.sentBytes - this.confirmedBytes;
  }

  get isFull(): boolean {
    return this.lacksRoom || this.flightBytes >= this.estimator.windowBytes;
  }

  /** Whether `tick` has anything to do. */
  get isBusy(): boolean {
    return this.untoldBytes > 0 || (!this.isStalled && (this.flightBytes > 0 || this.question !== 'none'));
  }

  /** Sends the front of `bytes`, unless the link has no room. */
  send(bytes: Stripe, pool: Uint8Array): void {
    const wantedBytes = Math.min(bytes.length, this.estimator.stripeBytes);
    const claim = this.link.claim(wantedBytes, wantedBytes);
    if (!claim) return void (this.lacksRoom = true);
    const { block, offset, payloadCapacity: length } = claim;
    const stripe = bytes.cut(length);
    writeHeader(block.words, offset, Kind.Stripe, stripeSubject(stripe.position, this.stripeCount++), length);
    copyBytes(block.bytes, offset + HEADER_BYTES, pool, stripe.at, length);
    this.commit(length, Commit.Batched);
    stripe.railBytes = this.sentBytes += length;
    stripe.sentMs = this.listenedMs;
    this.flight.push(stripe);
    if (this.flightBytes >= PROMPT_ACK_BYTES) this.loadedSinceMs ??= this.bond.nowMs();
  }

  /** Has a receipt go out with the next `sendAck`. */
  oweAck(): void {
    this.owesAck = true;
  }

  sendAck(): void {
    const asks = this.question === 'due';
    if (this.lacksRoom || !(this.owesAck || asks)) return;
    const claim = this.link.claim(ACK_BYTES, ACK_BYTES);
    if (!claim) return void (this.lacksRoom = true);
    const { words } = claim.block;
    writeHeader(words, claim.offset, Kind.StripeAck, 0, ACK_BYTES);
    writeAck(words, claim.offset + HEADER_BYTES, {
      delivered: this.bond.reorder.delivered,
      receivedBytes: this.receivedBytes,
      flags: (asks ? AckFlag.Asks : 0) | (this.owesAnswer ? AckFlag.Answers : 0),
    });
    this.commit(ACK_BYTES, Commit.Control);
    this.untoldBytes = this.untoldStripes = 0;
    this.owesAck = this.owesAnswer = false;
    if (!asks) return;
    this.question = this.flightBytes < PROMPT_ACK_BYTES ? 'timed' : 'queued';
    this.askedMs = this.bond.nowMs();
  }

  sendFin(): void {
    const claim = !this.hasSentFin && this.link.claim(0, 0);
    if (!claim) return;
    this.hasSentFin = true;
    writeHeader(claim.block.words, claim.offset, Kind.Fin, 0, 0);
    this.commit(0, Commit.Urgent);
  }

  askIfDue(nowMs: number): void {
    if (this.question === 'none' && nowMs - this.askedMs >= ASK_EVERY_MS) this.question = 'due';
  }

  tick(listenedMs: number): void {
    this.listenedMs += listenedMs;
    if (this.untoldBytes > 0) this.oweAck();
    if (this.flightBytes === 0 && this.question === 'none') return;
    this.overdueMs += listenedMs;
    if (this.overdueMs >= this.estimator.stallTimeoutMs) this.setStalled(true);
  }

  /** Whether `other` should take its stripes. One that has slowed to a trickle never stalls, yet holds up all behind it. */
  lagsBehind(other: Rail): boolean {
    if (other === this || other.isStalled || !this.flight.first) return false;
    if (this.isStalled) return true;
    const ageMs = this.listenedMs - this.flight.first.sentMs;
    return (
      ageMs >= this.estimator.stallTimeoutMs &&
      ageMs >= LAG_FACTOR * other.estimator.delayMs(other.flightBytes + this.flightBytes)
    );
  }

  /** Gives the stripes that have not been confirmed to the other rails. */
  recall(): void {
    const { retransmitQueue, gauges } = this.bond;
    for (let stripe = this.flight.shift(); stripe; stripe = this.flight.shift()) {
      retransmitQueue.recall(stripe);
      gauges.add(this.index, Gauge.Retransmits, 1);
    }
  }

  close(): void {
    this.bond.gauges.set(this.index, Gauge.Up, 0);
    void this.link.drop();
  }

  onFragment(kind: Kind, subject: number, block: Block, offset: number, length: number): number {
    if (kind === Kind.Stripe && length > 0) this.onStripe(subject, block, offset, length);
    else if (kind === Kind.StripeAck && length === ACK_BYTES) this.onAck(readAck(block.words, offset));
    else if (kind === Kind.Fin) this.bond.onFin();
    else throw protocolError(`a rail has brought a fragment of kind ${kind} and ${length} bytes`);
    this.bond.wake();
    return 0;
  }

  onRoom(): void {
    this.lacksRoom = false;
    this.bond.wake();
  }

  onAcknowledged(): void {
    throw protocolError('it acknowledged a mark on a rail');
  }

  onTurnEnd(): void {
    // It asks for none.
  }

  onLost({ code }: ShardwireError): void {
    this.bond.onRailLost(
      this,
      this.link.loss || (code === 'ERR_PROTOCOL' ? LinkFailure.Malformed : LinkFailure.Crashed),
    );
  }

  private onStripe(subject: number, { bytes }: Block, offset: number, length: number): void {
    const position = subject === this.lastSubject ? this.nextPosition : stripePosition(subject);
    this.bond.reorder.add(position, bytes, offset, length);
    this.lastSubject = subject;
    this.nextPosition = position + length;
    this.receivedBytes += length;
    this.untoldBytes += length;
    if (this.untoldBytes >= PROMPT_ACK_BYTES || ++this.untoldStripes >= PROMPT_ACK_STRIPES) this.oweAck();
  }

  private onAck({ delivered, receivedBytes, flags }: StripeAck): void {
    if (receivedBytes < this.confirmedBytes || receivedBytes > this.sentBytes)
      throw protocolError("it miscounted a rail's bytes");
    this.bond.retransmitQueue.onDelivered(delivered);
    if (receivedBytes > this.confirmedBytes) this.confirm(receivedBytes);
    if (flags & AckFlag.Answers) this.onAnswer();
    if (flags & AckFlag.Asks) this.owesAck = this.owesAnswer = true;
    this.updateGauges();
  }

  private updateGauges(): void {
    const { index, estimator } = this;
    const { gauges } = this.bond;
    const { retransmits } = this.link;
    gauges.add(index, Gauge.Retransmits, retransmits - this.countedRetransmits);
    this.countedRetransmits = retransmits;
    gauges.set(index, Gauge.RoundTripUs, Math.ceil(1000 * estimator.roundTripMs));
    gauges.set(index, Gauge.WindowBytes, Math.floor(estimator.windowBytes));
  }

  private confirm(receivedBytes: number): void {
    const { flight, loadedSinceMs } = this;
    const nowMs = this.bond.nowMs();
    if (loadedSinceMs !== undefined && !this.isStalled)
      this.estimator.onDelivered(receivedBytes - this.confirmedBytes, nowMs - loadedSinceMs);
    this.confirmedBytes = receivedBytes;
    this.loadedSinceMs = this.flightBytes >= PROMPT_ACK_BYTES ? nowMs : undefined;
    while (flight.first && flight.first.railBytes <= receivedBytes) flight.shift();
    this.setStalled(false);
  }

  private onAnswer(): void {
    if (this.question === 'none' || this.question === 'due') throw protocolError('it answered no question on a rail');
    if (this.question === 'timed') this.estimator.onRoundTrip(this.bond.nowMs() - this.askedMs);
    this.question = 'none';
    this.setStalled(false);
  }

  private setStalled(isStalled: boolean): void {
    this.overdueMs = 0;
    if (isStalled === this.isStalled) return;
    this.isStalled = isStalled;
    this.loadedSinceMs = undefined;
    this.bond.gauges.set(this.index, Gauge.Up, Number(!isStalled));
  }

  private commit(payloadBytes: number, how: Commit): void {
    this.link.commit(payloadBytes, how);
    this.bond.gauges.add(this.index, Gauge.BytesSent, HEADER_BYTES + payloadBytes);
  }
}
