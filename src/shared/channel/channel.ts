import { checkFunction, checkInteger } from '../base/checks.js';
import type { Deadline } from '../base/deadline.js';
import { Deferred } from '../base/deferred.js';
import { asShardwireError, protocolError, ShardwireError } from '../base/errors.js';
import { DeferredDeliveries } from '../base/time-slice.js';
import type { PeerMemory } from '../link/peer-memory.js';
import type { Transport, TransportListener } from '../link/transport.js';
import type { Block } from '../memory/block.js';
import { CloseKind } from '../wire/abort.js';
import { LINK_WINDOWS } from '../wire/credit.js';
import { Kind } from '../wire/fragment.js';
import type { RemoteRegion, Stream, Traffic } from './api.js';
import { AssemblyBudget } from './assembly-budget.js';
import { type ChannelContext, type Limits, noTraffic } from './context.js';
import type { ChannelHandover, StreamHandover } from './handover.js';
import { InboundCredit } from './inbound-credit.js';
import { DeliveryFailures, WHOLE_CONNECTION } from './delivery-failures.js';
import { type Flusher, FlushTracker } from './flush-tracker.js';
import { MessageMemory } from './message-memory.js';
import { Outbound } from './outbound.js';
import { dispatchPayload } from './payload-dispatch.js';
import { RingTable } from './publishing/ring-table.js';
import { Pulls } from './pull.js';
import { RegionClient } from './regions/region-client.js';
import { OneSided } from './regions/one-sided.js';
import type { ChannelStream } from './stream.js';
import { closedByPeer } from './stream-errors.js';
import { carriesRequests, LAST_NUMBERED_STREAM, StreamClass } from './stream-ids.js';
import { StreamTable, type TableEvents } from './stream-table.js';

/** For a channel that works on behalf of other threads. */
export interface ChannelObserver extends Omit<TableEvents, 'onAllSent'> {
  /** Threads can still begin to send on streams that the channel does not know of. */
  readonly isTaking: boolean;
  /** The last moment at which streams take more to send. */
  beforePeerClose(): void;
  onRoom(): void;
  onTraffic(): void;
}

/**
 * A connection's streams over one transport, and its life until the close.
 *
 * A side sends Close behind the last of its data, and Done once it has also received the peer's Close. The peer's
 * Done proves that it has everything, so whatever happens to the link after that, the close was clean.
 */
export class StreamChannel implements ChannelContext, TransportListener, TableEvents {
  readonly traffic = noTraffic();
  readonly outbound: Outbound;
  readonly flushTracker: FlushTracker;
  readonly credit: InboundCredit;
  readonly pulls: Pulls;
  readonly peerMemory: PeerMemory | undefined;
  readonly rings: RingTable | undefined;
  readonly streams: StreamTable;
  readonly operations: RegionClient;
  readonly oneSided: OneSided;
  readonly memory = new MessageMemory();
  readonly assemblyBudget = new AssemblyBudget();
  readonly deferred = new DeferredDeliveries();
  readonly deliveryFailures = new DeliveryFailures();
  remoteAddress = '';
  closeSent = false;
  private readonly closing = new Deferred<ShardwireError | undefined>();
  /** Set when the application has closed it, or disposed of it. */
  private ownClose: CloseKind | undefined = undefined;
  /** Set when the peer's Close has taken effect. `cause` says why nothing more can be sent. */
  private peerClose: { readonly kind: CloseKind; readonly cause: ShardwireError } | undefined = undefined;
  /** The peer's Close, while handlers have yet to get what came before it, and may answer that. */
  private earlyClose: CloseKind | undefined = undefined;
  /** The peer's Close has come in this turn. Promises that it settles may yet end streams, or close. */
  private awaitsTurnEnd = false;
  /** Some streams have yet to be told of this side's close. */
  private isTelling = false;
  private doneSent = false;
  private doneReceived = false;
  private finishing = false;
  /** How things stood when the connection failed. */
  private undelivered: string | undefined = undefined;
  private outcome: { readonly cause: ShardwireError | undefined } | undefined = undefined;

  constructor(
    private readonly transport: Transport,
    readonly limits: Limits,
    readonly isConnectingSide: boolean,
    private readonly observer?: ChannelObserver,
  ) {
    this.outbound = new Outbound(transport, LINK_WINDOWS);
    this.flushTracker = new FlushTracker(this.outbound);
    this.credit = new InboundCredit(transport, this.outbound);
    this.pulls = new Pulls(transport);
    this.peerMemory = transport.peerMemory;
    this.rings = this.peerMemory && new RingTable(this.outbound, this.peerMemory);
    this.operations = new RegionClient(this.outbound, this.flushTracker);
    this.oneSided = new OneSided(this.operations, this.peerMemory?.expectRegion, () => this.advanceClose());
    this.streams = new StreamTable(this, this, transport.maxOvertaking);
    transport.listener = this;
  }

  get closed(): Promise<ShardwireError | undefined> {
    return this.closing.promise;
  }

  /** Nothing more will arrive, and nothing more can be sent. */
  get isEnding(): boolean {
    return this.outcome !== undefined || this.peerClose !== undefined;
  }

  /** Whether the peer's close has ended the numbered streams that it never used. */
  get peerHasFinished(): boolean {
    return this.peerClose?.kind === CloseKind.Finishing;
  }

  get isOver(): boolean {
    return this.outcome !== undefined;
  }

  /** Set once the connection has failed. */
  get failure(): ShardwireError | undefined {
    return this.outcome?.cause;
  }

  get hasFailed(): boolean {
    return this.failure !== undefined;
  }

  stream(id = 0): Stream {
    return this.fixedStream(checkInteger('id', id, 0, LAST_NUMBERED_STREAM));
  }

  fixedStream(id: number): Stream {
    return this.streams.numbered(id).front;
  }

  openStream(): Stream {
    return this.openStreams(StreamClass.Application, 1)[0];
  }

  /** All or none, with consecutive ids. */
  openStreams(streamClass: StreamClass, count: number): Stream[] {
    if (this.ownClose !== undefined) throw new ShardwireError('ERR_CLOSED', 'Cannot open a stream after close().');
    this.streams.checkRoom(streamClass, count);
    const streams: Stream[] = [];
    while (streams.length < count) streams.push(this.streams.open(streamClass).front);
    return streams;
  }

  openRegion(key: Uint8Array, options?: Deadline): Promise<RemoteRegion> {
    return this.oneSided.open(key, options);
  }

  onStream(handler: (stream: Stream) => void): void {
    checkFunction('handler', handler);
    this.acceptStreams(StreamClass.Application, handler);
  }

  acceptStreams(streamClass: StreamClass, handler: ((stream: Stream) => void) | undefined): void {
    this.streams.acceptQueues[streamClass].setHandler(handler);
  }

  stats(): Traffic {
    this.outbound.writer.seal();
    return { ...this.traffic };
  }

  /** The first call's kind holds. */
  beginClose(kind: CloseKind): void {
    if (this.ownClose !== undefined) return;
    this.ownClose = kind;
    this.oneSided.refuse(new ShardwireError('ERR_CLOSED', 'Cannot use a region after close().'));
    this.isTelling = true;
    for (const stream of this.streams.all()) stream.onOwnClose(kind);
    this.isTelling = false;
    this.advanceClose();
  }

  /** Has the peer's Close take effect now, if it was waiting for handlers. */
  acceptEarlyClose(): void {
    try {
      if (this.earlyClose !== undefined && !this.isEnding) this.acceptClose(this.earlyClose);
    } catch (error) {
      this.fail(asShardwireError(error));
    }
  }

  fail(cause: ShardwireError): void {
    this.finishWith(this.doneReceived ? undefined : cause);
  }

  finishWith(cause: ShardwireError | undefined): void {
    if (this.outcome) return;
    this.outcome = { cause };
    this.outbound.stop();
    this.undelivered = this.describeUndelivered();
    const hasQueued = this.streams.all().some(({ id, sender }) => sender.queuedBytes > 0 && !carriesRequests(id));
    if (cause && (this.flushTracker.hasUnconfirmed || hasQueued)) this.deliveryFailures.add(WHOLE_CONNECTION, cause);
    const dropped = this.transport.drop();
    if (cause) for (const stream of this.streams.all()) stream.onConnectionFailed(cause);
    const refusal = cause ?? new ShardwireError('ERR_CLOSED', 'The connection has closed.');
    this.operations.fail(refusal);
    this.oneSided.fail(refusal);
    this.rings?.close();
    this.flushTracker.finish(cause);
    void dropped.then(() => this.deferred.idle()).then(() => this.closing.resolve(cause));
  }

  describeUndelivered(): string {
    const unconfirmed = `up to ${this.outbound.outstandingBytes} bytes had left without being confirmed`;
    return this.undelivered ?? `${this.queuedBytes} bytes were still queued, and ${unconfirmed}`;
  }

  get queuedBytes(): number {
    return this.streams.all().reduce((sum, { sender }) => sum + sender.queuedBytes, 0);
  }

  /** For a channel whose streams have given up what they held. It sends and receives nothing afterwards. */
  handOver(streams: readonly StreamHandover[], successor: { outbound: Outbound; flusher: Flusher }): ChannelHandover {
    this.credit.settle();
    const operations = this.operations.moveTo(successor.outbound, successor.flusher);
    const { hasUnconfirmed } = this.flushTracker;
    const latestFlushId = this.flushTracker.handOver(successor.flusher);
    const { closeSent, doneSent, doneReceived, finishing } = this;
    const close = { peerKind: this.peerClose?.kind, closeSent, doneSent, doneReceived, finishing };
    // It is not for this channel to hang up any more.
    this.finishing = true;
    const deliveryFailures = [...this.deliveryFailures.byStream].map(([id, { code, message }]) => ({
      id,
      code,
      message,
    }));
    this.deliveryFailures.clear();
    const rings = this.rings?.handOver() ?? [];
    const outbound = this.outbound.handOver();
    return {
      ...this.streams.handOver(),
      close,
      streams,
      operations,
      latestFlushId,
      hasUnconfirmed,
      deliveryFailures,
      outbound,
      rings,
    };
  }

  /** For a new channel. The operations under way are left to the caller. */
  takeOver(handover: ChannelHandover): void {
    this.outbound.takeOver(handover.outbound);
    this.flushTracker.takeOver(handover.latestFlushId, handover.hasUnconfirmed);
    for (const { id, code, message } of handover.deliveryFailures)
      this.deliveryFailures.add(id, new ShardwireError(code, message));
    this.rings?.takeOver(handover.rings);
    this.streams.takeOver(handover);
    const { peerKind, ...progress } = handover.close;
    Object.assign(this, progress);
    if (this.finishing) this.outbound.stop();
    if (peerKind !== undefined) this.acceptClose(peerKind);
  }

  onFragment(kind: Kind, subject: number, block: Block, offset: number, length: number): number {
    if (kind === Kind.Data) {
      const messages = this.streams.receiving(subject).receiver.onData(block, offset, length);
      this.observer?.onTraffic();
      return messages;
    }
    if (length === 0) this.onControl(kind, subject);
    else dispatchPayload(this, kind, subject, block, offset, length);
    this.observer?.onTraffic();
    return 0;
  }

  onRoom(): void {
    this.outbound.pump();
    this.observer?.onRoom();
    this.advanceClose();
  }

  onAcknowledged(flushId: number): void {
    this.flushTracker.acknowledge(flushId);
  }

  onTurnEnd(): void {
    this.outbound.writer.endTurn();
    this.credit.grantIfDue();
    this.pulls.onTurnEnd();
    this.flushTracker.confirmLater();
    this.observer?.onTraffic();
    if (!this.awaitsTurnEnd) return;
    this.awaitsTurnEnd = false;
    this.advanceClose();
  }

  onLost(cause: ShardwireError): void {
    this.fail(cause);
  }

  onCreated(stream: ChannelStream): void {
    this.observer?.onCreated(stream);
    if (this.outcome?.cause) stream.onConnectionFailed(this.outcome.cause);
    if (this.ownClose !== undefined) stream.onOwnClose(this.ownClose);
    if (this.peerClose) stream.onPeerClose(this.peerClose.kind, this.peerClose.cause);
  }

  onOpened(stream: ChannelStream): void {
    this.observer?.onOpened(stream);
  }

  onSenderFailed(stream: ChannelStream): void {
    this.observer?.onSenderFailed(stream);
  }

  onRetired(stream: ChannelStream, isOwn: boolean): void {
    this.observer?.onRetired(stream, isOwn);
  }

  onAllSent(): void {
    this.advanceClose();
  }

  private onControl(kind: Kind, subject: number): void {
    switch (kind) {
      case Kind.Open:
        return this.streams.onPeerOpen(subject);
      case Kind.Cancel:
        return this.streams.receiving(subject).receiver.onCancel();
      case Kind.End:
        return this.streams.find(subject)?.onPeerEnd();
      case Kind.Reset:
        return this.streams.find(subject)?.onPeerReset();
      case Kind.Close:
        return this.onPeerClose(subject);
      case Kind.Done:
        this.acceptEarlyClose();
        if (!this.closeSent || !this.peerClose) throw protocolError('it confirmed a close that had not happened');
        this.doneReceived = true;
        return this.advanceClose();
      case Kind.FlushRequest:
        // The shard has answered it.
        return;
      default:
        throw protocolError(`an empty fragment has the unknown kind ${kind}`);
    }
  }

  private onPeerClose(kind: CloseKind): void {
    if (this.peerClose || this.earlyClose !== undefined) throw protocolError('it closed twice');
    if (kind > CloseKind.Finishing) throw protocolError(`its close is of the unknown kind ${kind}`);
    if (!this.deferred.isBusy) return this.acceptClose(kind);
    this.earlyClose = kind;
    void this.deferred.idle().then(() => this.acceptEarlyClose());
  }

  private acceptClose(kind: CloseKind): void {
    this.awaitsTurnEnd = this.ownClose === undefined;
    this.transport.requestTurnEnd();
    this.observer?.beforePeerClose();
    const cause = closedByPeer();
    this.peerClose = { kind, cause };
    this.oneSided.refuse(cause);
    for (const stream of this.streams.all()) stream.onPeerClose(kind, cause);
    this.advanceClose();
  }

  private advanceClose(): void {
    const { outbound, ownClose } = this;
    if (this.outcome || (ownClose === undefined && !this.peerClose)) return;
    if (this.awaitsTurnEnd || this.isTelling || this.observer?.isTaking) return;
    if (!this.streams.allSent || !this.oneSided.isIdle) return;
    if (!this.closeSent) outbound.sendControl(Kind.Close, ownClose ?? CloseKind.Aborting);
    this.closeSent = true;
    if (this.peerClose && !this.doneSent) {
      this.doneSent = true;
      outbound.sendControl(Kind.Done, 0);
    }
    if (!this.doneReceived || this.finishing || outbound.hasQueuedControls) return;
    this.finishing = true;
    outbound.stop();
    this.transport.finish();
  }
}
