import { protocolError, type ShardwireError } from '../../base/errors.js';
import { List } from '../../base/list.js';
import { type Block, copyBytes } from '../../memory/block.js';
import { HEADER_BYTES, Kind, writeHeader } from '../../wire/fragment.js';
import {
  readReceipt,
  type Receipt,
  RECEIPT_BYTES,
  ReceiptFlag,
  stripePosition,
  stripeSubject,
  writeReceipt,
} from '../../wire/rail.js';
import { Loss } from '../link.js';
import { Commit, type Transport, type TransportListener } from '../transport.js';
import type { Backlog, Stripe } from './backlog.js';
import { Gauge, type Gauges } from './gauges.js';
import { Pace, PROMPT_RECEIPT_BYTES } from './pace.js';
import type { Reorder } from './reorder.js';

/** While its bond sends. The answers show which rail is the quickest, and that an unused one still works. */
const ASK_EVERY_MS = 50;
/** Each stripe may hold one of the sender's fragments. */
const PROMPT_RECEIPT_STRIPES = 16;
/** So that rails which are slow alike do not pass their stripes back and forth. */
const LAG_FACTOR = 4;

export interface RailLink extends Pick<Transport, 'listener' | 'claim' | 'commit' | 'drop'> {
  readonly loss: Loss;
  readonly retransmits: number;
}

export interface RailOwner {
  readonly backlog: Backlog;
  readonly reorder: Reorder;
  readonly gauges: Gauges;
  nowMs(): number;
  /** Asks for a call of `send` or `sendReceipt`. */
  wake(): void;
  onFarewell(): void;
  onRailLost(rail: Rail, loss: Loss): void;
}

/**
 * One link of a bond. The link is reliable by itself, so a count of bytes says which stripes have arrived. When that
 * count is overdue the rail is stalled: it gets no stripes until it is heard from again, and nothing is torn down.
 */
export class Rail implements TransportListener {
  readonly pace = new Pace();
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
  private owesReceipt = false;
  private owesAnswer = false;
  private hasSaidFarewell = false;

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
    return this.lacksRoom || this.flightBytes >= this.pace.windowBytes;
  }

  /** Whether `tick` has anything to do. */
  get isBusy(): boolean {
    return this.untoldBytes > 0 || (!this.isStalled && (this.flightBytes > 0 || this.question !== 'none'));
  }

  /** Sends the front of `bytes`, unless the link has no room. */
  send(bytes: Stripe, pool: Uint8Array): void {
    const wantedBytes = Math.min(bytes.length, this.pace.stripeBytes);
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
    if (this.flightBytes >= PROMPT_RECEIPT_BYTES) this.loadedSinceMs ??= this.bond.nowMs();
  }

  /** Has a receipt go out with the next `sendReceipt`. */
  oweReceipt(): void {
    this.owesReceipt = true;
  }

  sendReceipt(): void {
    const asks = this.question === 'due';
    if (this.lacksRoom || !(this.owesReceipt || asks)) return;
    const claim = this.link.claim(RECEIPT_BYTES, RECEIPT_BYTES);
    if (!claim) return void (this.lacksRoom = true);
    const { words } = claim.block;
    writeHeader(words, claim.offset, Kind.Receipt, 0, RECEIPT_BYTES);
    writeReceipt(words, claim.offset + HEADER_BYTES, {
      delivered: this.bond.reorder.delivered,
      receivedBytes: this.receivedBytes,
      flags: (asks ? ReceiptFlag.Asks : 0) | (this.owesAnswer ? ReceiptFlag.Answers : 0),
    });
    this.commit(RECEIPT_BYTES, Commit.Control);
    this.untoldBytes = this.untoldStripes = 0;
    this.owesReceipt = this.owesAnswer = false;
    if (!asks) return;
    this.question = this.flightBytes < PROMPT_RECEIPT_BYTES ? 'timed' : 'queued';
    this.askedMs = this.bond.nowMs();
  }

  sayFarewell(): void {
    const claim = !this.hasSaidFarewell && this.link.claim(0, 0);
    if (!claim) return;
    this.hasSaidFarewell = true;
    writeHeader(claim.block.words, claim.offset, Kind.Farewell, 0, 0);
    this.commit(0, Commit.Urgent);
  }

  askIfDue(nowMs: number): void {
    if (this.question === 'none' && nowMs - this.askedMs >= ASK_EVERY_MS) this.question = 'due';
  }

  tick(listenedMs: number): void {
    this.listenedMs += listenedMs;
    if (this.untoldBytes > 0) this.oweReceipt();
    if (this.flightBytes === 0 && this.question === 'none') return;
    this.overdueMs += listenedMs;
    if (this.overdueMs >= this.pace.patienceMs) this.setStalled(true);
  }

  /** Whether `other` should take its stripes. One that has slowed to a trickle never stalls, yet holds up all behind it. */
  lagsBehind(other: Rail): boolean {
    if (other === this || other.isStalled || !this.flight.first) return false;
    if (this.isStalled) return true;
    const ageMs = this.listenedMs - this.flight.first.sentMs;
    return (
      ageMs >= this.pace.patienceMs && ageMs >= LAG_FACTOR * other.pace.delayMs(other.flightBytes + this.flightBytes)
    );
  }

  /** Gives the stripes that have not been confirmed to the other rails. */
  recall(): void {
    const { backlog, gauges } = this.bond;
    for (let stripe = this.flight.shift(); stripe; stripe = this.flight.shift()) {
      backlog.recall(stripe);
      gauges.add(this.index, Gauge.Retransmits, 1);
    }
  }

  close(): void {
    this.bond.gauges.set(this.index, Gauge.Up, 0);
    void this.link.drop();
  }

  onFragment(kind: Kind, subject: number, block: Block, offset: number, length: number): number {
    if (kind === Kind.Stripe && length > 0) this.onStripe(subject, block, offset, length);
    else if (kind === Kind.Receipt && length === RECEIPT_BYTES) this.onReceipt(readReceipt(block.words, offset));
    else if (kind === Kind.Farewell) this.bond.onFarewell();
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
    this.bond.onRailLost(this, this.link.loss || (code === 'ERR_PROTOCOL' ? Loss.Malformed : Loss.Crashed));
  }

  private onStripe(subject: number, { bytes }: Block, offset: number, length: number): void {
    const position = subject === this.lastSubject ? this.nextPosition : stripePosition(subject);
    this.bond.reorder.add(position, bytes, offset, length);
    this.lastSubject = subject;
    this.nextPosition = position + length;
    this.receivedBytes += length;
    this.untoldBytes += length;
    if (this.untoldBytes >= PROMPT_RECEIPT_BYTES || ++this.untoldStripes >= PROMPT_RECEIPT_STRIPES) this.oweReceipt();
  }

  private onReceipt({ delivered, receivedBytes, flags }: Receipt): void {
    if (receivedBytes < this.confirmedBytes || receivedBytes > this.sentBytes)
      throw protocolError("it miscounted a rail's bytes");
    this.bond.backlog.onDelivered(delivered);
    if (receivedBytes > this.confirmedBytes) this.confirm(receivedBytes);
    if (flags & ReceiptFlag.Answers) this.onAnswer();
    if (flags & ReceiptFlag.Asks) this.owesReceipt = this.owesAnswer = true;
    this.updateGauges();
  }

  private updateGauges(): void {
    const { index, pace } = this;
    const { gauges } = this.bond;
    const { retransmits } = this.link;
    gauges.add(index, Gauge.Retransmits, retransmits - this.countedRetransmits);
    this.countedRetransmits = retransmits;
    gauges.set(index, Gauge.RoundTripUs, Math.ceil(1000 * pace.roundTripMs));
    gauges.set(index, Gauge.WindowBytes, Math.floor(pace.windowBytes));
  }

  private confirm(receivedBytes: number): void {
    const { flight, loadedSinceMs } = this;
    const nowMs = this.bond.nowMs();
    if (loadedSinceMs !== undefined && !this.isStalled)
      this.pace.onDelivered(receivedBytes - this.confirmedBytes, nowMs - loadedSinceMs);
    this.confirmedBytes = receivedBytes;
    this.loadedSinceMs = this.flightBytes >= PROMPT_RECEIPT_BYTES ? nowMs : undefined;
    while (flight.first && flight.first.railBytes <= receivedBytes) flight.shift();
    this.setStalled(false);
  }

  private onAnswer(): void {
    if (this.question === 'none' || this.question === 'due') throw protocolError('it answered no question on a rail');
    if (this.question === 'timed') this.pace.onRoundTrip(this.bond.nowMs() - this.askedMs);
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
