import { checkFunction, checkInteger } from '../base/checks.js';
import type { Deadline } from '../base/deadline.js';
import { Deferred } from '../base/deferred.js';
import { protocolError, ShardwireError } from '../base/errors.js';
import type { PeerMemory } from '../link/peer-memory.js';
import type { Transport, TransportListener } from '../link/transport.js';
import type { Block } from '../memory/block.js';
import { ENDED_STREAMS, GRANT_BYTES, grantedBytes, grantedStream } from '../wire/credit.js';
import { Kind } from '../wire/fragment.js';
import type { Reply } from '../wire/one-sided.js';
import { PAIR_BYTES, readPair } from '../wire/pull.js';
import type { Channel, RemoteRegion, Stream, Traffic } from './api.js';
import { type ChannelContext, type Limits, noTraffic } from './context.js';
import type { ChannelHandover, StreamHandover } from './handover.js';
import { InboundCredit } from './inbound-credit.js';
import { Marks } from './marks.js';
import { Outbound } from './outbound.js';
import { Pull, Pulls } from './pull.js';
import { RegionCalls, type SuccessorPort } from './regions/calls.js';
import { OneSided } from './regions/one-sided.js';
import type { ChannelStream } from './stream.js';
import { LAST_NUMBERED_STREAM, StreamTable, type TableEvents } from './stream-table.js';

/** For a channel that works on behalf of other threads. */
export interface ChannelObserver extends Omit<TableEvents, 'onAllSent'> {
  /** The last moment at which streams take more to send. */
  beforePeerClose(): void;
  onTraffic(): void;
}

/**
 * A connection's streams over one transport, and its life until the close.
 *
 * A side sends Close behind the last of its data, and Done once it has also received the peer's Close. The peer's
 * Done proves that it has everything, so whatever happens to the link after that, the close was clean.
 */
export class StreamChannel implements Channel, ChannelContext, TransportListener, TableEvents {
  readonly traffic = noTraffic();
  readonly outbound: Outbound;
  readonly marks: Marks;
  readonly credit: InboundCredit;
  readonly pulls: Pulls;
  readonly peerMemory: PeerMemory | undefined;
  readonly streams: StreamTable;
  readonly calls: RegionCalls;
  readonly oneSided: OneSided;
  private readonly closing = new Deferred<ShardwireError | undefined>();
  private closedHere = false;
  private closeSent = false;
  /** Set when the peer's Close has arrived: why nothing more can be sent. */
  private peerClose: ShardwireError | undefined = undefined;
  private doneSent = false;
  private doneReceived = false;
  private finishing = false;
  /** How things stood when the connection failed. */
  private undelivered: string | undefined = undefined;
  private outcome: { readonly cause: ShardwireError | undefined } | undefined = undefined;

  constructor(
    private readonly transport: Transport,
    readonly limits: Limits,
    isConnectingSide: boolean,
    private readonly observer?: ChannelObserver,
  ) {
    this.outbound = new Outbound(transport);
    this.marks = new Marks(this.outbound);
    this.credit = new InboundCredit(transport, this.outbound);
    this.pulls = new Pulls(transport);
    this.peerMemory = transport.peerMemory;
    this.calls = new RegionCalls(this.outbound, this.marks);
    this.oneSided = new OneSided(this.calls, this.peerMemory?.expectRegion, () => this.advanceClose());
    this.streams = new StreamTable(this, this, isConnectingSide, transport.mostOvertaking);
    transport.listener = this;
  }

  get closed(): Promise<ShardwireError | undefined> {
    return this.closing.promise;
  }

  /** Nothing more will arrive, and nothing more can be sent. */
  get isEnding(): boolean {
    return this.outcome !== undefined || this.peerClose !== undefined;
  }

  /** Set once the connection has failed. */
  get failure(): ShardwireError | undefined {
    return this.outcome?.cause;
  }

  stream(id = 0): Stream {
    return this.fixedStream(checkInteger('id', id, 0, LAST_NUMBERED_STREAM));
  }

  fixedStream(id: number): Stream {
    return this.streams.numbered(id).front;
  }

  openStream(): Stream {
    if (this.closedHere) throw new ShardwireError('ERR_CLOSED', 'Cannot open a stream after close().');
    return this.streams.open().front;
  }

  openRegion(key: Uint8Array, options?: Deadline): Promise<RemoteRegion> {
    return this.oneSided.open(key, options);
  }

  onStream(handler: (stream: Stream) => void): void {
    checkFunction('handler', handler);
    this.streams.announcer.setHandler(handler);
  }

  stats(): Traffic {
    this.outbound.writer.seal();
    return { ...this.traffic };
  }

  beginClose(): void {
    if (this.closedHere) return;
    this.closedHere = true;
    this.oneSided.refuse(new ShardwireError('ERR_CLOSED', 'Cannot use a region after close().'));
    for (const stream of this.streams.all()) stream.onOwnClose();
    this.advanceClose();
  }

  fail(cause: ShardwireError): void {
    this.finishWith(this.doneReceived ? undefined : cause);
  }

  finishWith(cause: ShardwireError | undefined): void {
    if (this.outcome) return;
    this.outcome = { cause };
    this.outbound.stop();
    this.undelivered = this.describeUndelivered();
    const dropped = this.transport.drop();
    if (cause) for (const stream of this.streams.all()) stream.onConnectionFailed(cause);
    const refusal = cause ?? new ShardwireError('ERR_CLOSED', 'The connection has closed.');
    this.calls.fail(refusal);
    this.oneSided.fail(refusal);
    this.marks.finish(cause);
    void dropped.then(() => this.closing.resolve(cause));
  }

  describeUndelivered(): string {
    const unconfirmed = `up to ${this.outbound.outstandingBytes} bytes had left without being confirmed`;
    return this.undelivered ?? `${this.queuedBytes} bytes were still queued, and ${unconfirmed}`;
  }

  get queuedBytes(): number {
    return this.streams.all().reduce((sum, { sender }) => sum + sender.queuedBytes, 0);
  }

  /** For a channel whose streams have given up what they held. It sends and receives nothing afterwards. */
  handOver(streams: readonly StreamHandover[], port: SuccessorPort, held: () => Promise<void>): ChannelHandover {
    this.credit.settle();
    this.oneSided.port = port;
    const calls = this.calls.handOver(port);
    const latestMark = this.marks.handOver(held);
    return { ...this.streams.handOver(), streams, calls, latestMark, outbound: this.outbound.handOver() };
  }

  /** For a new channel. `onCall` gets the reply to each call that is still awaited. */
  takeOver(handover: ChannelHandover, onCall: (ticket: number, reply: Promise<Reply>) => void): void {
    this.outbound.takeOver(handover.outbound);
    this.marks.takeOver(handover.latestMark);
    this.streams.takeOver(handover);
    for (const call of handover.calls) {
      const reply = this.oneSided.track(this.calls.takeOver(call));
      if (call.ticket !== undefined) onCall(call.ticket, reply);
    }
  }

  onFragment(kind: Kind, subject: number, block: Block, offset: number, length: number): number {
    if (kind === Kind.Data) {
      const messages = this.receiving(subject).receiver.onData(block, offset, length);
      this.observer?.onTraffic();
      return messages;
    }
    if (length === 0) this.onControl(kind, subject);
    else this.onPayload(kind, subject, block, offset, length);
    return 0;
  }

  onRoom(): void {
    this.outbound.pump();
    this.advanceClose();
  }

  onAcknowledged(mark: number): void {
    this.marks.acknowledge(mark);
  }

  onTurnEnd(): void {
    this.outbound.writer.endTurn();
    this.credit.grantIfDue();
    this.pulls.onTurnEnd();
    this.observer?.onTraffic();
  }

  onLost(cause: ShardwireError): void {
    this.fail(cause);
  }

  onCreated(stream: ChannelStream): void {
    this.observer?.onCreated(stream);
    if (this.outcome?.cause) stream.onConnectionFailed(this.outcome.cause);
    if (this.closedHere) stream.onOwnClose();
    if (this.peerClose) stream.onPeerClose(this.peerClose);
  }

  onPeerReset(stream: ChannelStream): void {
    this.observer?.onPeerReset(stream);
  }

  onRetired(stream: ChannelStream, isOwn: boolean): void {
    this.observer?.onRetired(stream, isOwn);
  }

  onAllSent(): void {
    this.advanceClose();
  }

  private onPayload(kind: Kind, subject: number, block: Block, offset: number, length: number): void {
    switch (kind) {
      case Kind.Credit:
        return this.onGrants(block, offset, length);
      case Kind.Pull:
        return this.receiving(subject).receiver.onPull(new Pull(block, offset, length));
      case Kind.Pulled:
        return this.onPulled(subject, block, offset, length);
      case Kind.GetData:
        return this.calls.onGetData(subject, block, offset, length);
      case Kind.Reply:
        return this.calls.onReply(subject, block, offset, length);
      case Kind.Request:
        // The shard has answered it.
        return;
      default:
        throw protocolError(`a fragment of kind ${kind} has a payload`);
    }
  }

  private onPulled(id: number, { words }: Block, offset: number, length: number): void {
    if (length !== PAIR_BYTES) throw protocolError('its answer to an offer is malformed');
    const [pulledBytes, refused] = readPair(words, offset);
    this.pulls.refused ||= refused !== 0;
    this.streams.find(id)?.sender.onPulled(pulledBytes);
  }

  private onControl(kind: Kind, subject: number): void {
    switch (kind) {
      case Kind.Open:
        return this.streams.onPeerOpen(subject);
      case Kind.Cancel:
        return this.receiving(subject).receiver.onCancel();
      case Kind.End:
        return this.streams.find(subject)?.onPeerEnd();
      case Kind.Reset:
        return this.streams.find(subject)?.onPeerReset();
      case Kind.Close:
        return this.onPeerClose();
      case Kind.Done:
        if (!this.closeSent || !this.peerClose) throw protocolError('it confirmed a close that had not happened');
        this.doneReceived = true;
        return this.advanceClose();
      case Kind.Mark:
        // The shard has answered it.
        return;
      default:
        throw protocolError(`an empty fragment has the unknown kind ${kind}`);
    }
  }

  private receiving(id: number): ChannelStream {
    const stream = this.streams.find(id);
    if (!stream?.isReceiving) throw protocolError(`it sent on stream ${id} after ending it`);
    return stream;
  }

  private onGrants({ words }: Block, offset: number, length: number): void {
    if (length % GRANT_BYTES !== 0) throw protocolError('a list of grants is cut short');
    for (let at = offset; at < offset + length; at += GRANT_BYTES) {
      const id = grantedStream(words, at);
      this.outbound.grant(id === ENDED_STREAMS ? undefined : this.streams.find(id)?.sender, grantedBytes(words, at));
    }
    this.onRoom();
  }

  private onPeerClose(): void {
    if (this.peerClose) throw protocolError('it closed twice');
    this.observer?.beforePeerClose();
    const cause = (this.peerClose = new ShardwireError('ERR_CLOSED', 'The peer has closed the connection.'));
    this.oneSided.refuse(cause);
    for (const stream of this.streams.all()) stream.onPeerClose(cause);
    this.advanceClose();
  }

  private advanceClose(): void {
    const { outbound } = this;
    if (this.outcome || !(this.closedHere || this.peerClose) || !this.streams.allSent || !this.oneSided.isIdle) return;
    if (!this.closeSent) outbound.sendControl(Kind.Close, 0);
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
