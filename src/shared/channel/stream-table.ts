import { protocolError, ShardwireError } from '../base/errors.js';
import { Kind } from '../wire/fragment.js';
import { AcceptQueue } from './accept-queue.js';
import type { Stream } from './api.js';
import type { ChannelContext } from './context.js';
import type { ChannelHandover } from './handover.js';
import { ChannelStream, type StreamOwner } from './stream.js';
import {
  carriesRequests,
  classOf,
  firstOpenedId,
  ID_STEP,
  isOpenedByPeer,
  LAST_FIXED_STREAM,
  STREAM_CLASSES,
  StreamClass,
} from './stream-ids.js';

/** For each series. */
export const MAX_OPENED_STREAMS = 65_536;

export function tooManyStreams(): ShardwireError {
  const advice =
    'A stream is open until the peer has taken it with onStream, and both sides have ended it or one destroyed it.';
  return new ShardwireError('ERR_NO_RESOURCES', `Cannot open more than ${MAX_OPENED_STREAMS} streams. ${advice}`);
}

export interface TableEvents {
  /** Brings a new stream to the state that the connection is in. */
  onCreated(stream: ChannelStream): void;
  /** The peer's stream waits to be accepted. */
  onOpened(stream: ChannelStream): void;
  onAllSent(): void;
  onSenderFailed(stream: ChannelStream): void;
  onRetired(stream: ChannelStream, isOwn: boolean): void;
}

/** The streams of one class that one side opens. The connecting side's ids are even, the other's odd. */
export class Series {
  openCount = 0;
  constructor(public nextId: number) {}
}

/** A connection's streams by id. Numbered ones stay for good; opened ones leave when they are retired. */
export class StreamTable implements StreamOwner {
  /** By `StreamClass`. */
  readonly acceptQueues: readonly AcceptQueue<ChannelStream>[];
  resetCount = 0;
  private readonly streams = new Map<number, ChannelStream>();
  /** By the remainder of an id. */
  private readonly series = Array.from({ length: ID_STEP }, (_, index) => new Series(LAST_FIXED_STREAM + 1 + index));
  private sendingCount = 0;

  constructor(
    private readonly context: ChannelContext,
    private readonly events: TableEvents,
    private readonly maxOvertaking: number,
  ) {
    this.acceptQueues = STREAM_CLASSES.map(
      () => new AcceptQueue((stream: ChannelStream) => this.accept(stream), context.deferred),
    );
  }

  /** Whether no stream has anything more to send. */
  get allSent(): boolean {
    return this.sendingCount === 0;
  }

  /** The application's. */
  get openCount(): number {
    return [true, false].reduce(
      (sum, side) => sum + this.seriesOf(firstOpenedId(side, StreamClass.Application)).openCount,
      0,
    );
  }

  ownSeries(streamClass: StreamClass): Series {
    return this.seriesOf(firstOpenedId(this.context.isConnectingSide, streamClass));
  }

  all(): ChannelStream[] {
    return [...this.streams.values()];
  }

  numbered(id: number): ChannelStream {
    return this.streams.get(id) ?? this.create(id, true);
  }

  /** Undefined for an opened stream that is not here. */
  get(id: number): ChannelStream | undefined {
    return id <= LAST_FIXED_STREAM ? this.numbered(id) : this.streams.get(id);
  }

  /** For an id from the peer. Undefined if that stream has been retired. */
  find(id: number): ChannelStream | undefined {
    const stream = this.get(id);
    if (!stream && id >= this.seriesOf(id).nextId) throw protocolError(`it used stream ${id}, which nobody opened`);
    return stream;
  }

  /** The stream, if the peer may still send on it. */
  receiving(id: number): ChannelStream {
    const stream = this.find(id);
    if (!stream?.isReceiving) throw protocolError(`it sent on stream ${id} after ending it`);
    return stream;
  }

  /** As `find`, for a fragment that answers what this side has sent. So it makes no stream. */
  findUsed(id: number): ChannelStream | undefined {
    if (id > LAST_FIXED_STREAM || this.streams.has(id)) return this.find(id);
    throw protocolError(`it answered bytes that were never sent, on stream ${id}`);
  }

  /** Throws unless that many more may be opened. */
  checkRoom(streamClass: StreamClass, count: number): void {
    if (this.ownSeries(streamClass).openCount + count > MAX_OPENED_STREAMS) throw tooManyStreams();
  }

  open(streamClass: StreamClass): ChannelStream {
    const own = this.ownSeries(streamClass);
    this.checkRoom(streamClass, 1);
    this.context.outbound.sendControl(Kind.Open, own.nextId);
    return this.createNext(own, true);
  }

  /** A handler is about to get one of the peer's streams. */
  accept(stream: ChannelStream): Stream {
    this.acceptQueues[classOf(stream.id)].waiting.delete(stream);
    stream.announce();
    return stream.front;
  }

  /** An Open that has overtaken others stands for them too, and it may have overtaken the ends that made room for it. */
  onPeerOpen(id: number): void {
    const { maxOvertaking } = this;
    const [peers, acceptQueue] = [this.seriesOf(id), this.acceptQueues[classOf(id)]];
    if (!isOpenedByPeer(id, this.context.isConnectingSide) || Math.abs(id - peers.nextId) > ID_STEP * maxOvertaking) {
      throw protocolError(`it opened stream ${id} when ${peers.nextId} was next`);
    }
    while (peers.nextId <= id) {
      if (Math.max(peers.openCount, acceptQueue.waiting.size) >= MAX_OPENED_STREAMS + maxOvertaking) {
        throw protocolError(`it opened more than ${MAX_OPENED_STREAMS} streams`);
      }
      this.queueForAccept(this.createNext(peers, false));
    }
  }

  /** For an id of this side's that was handed out elsewhere. The peer expects them in order. Returns the new ids. */
  openUpTo(id: number): number[] {
    const opened = [];
    const own = this.ownSeries(classOf(id));
    while (this.seriesOf(id) === own && own.nextId <= id) opened.push(this.open(classOf(id)).id);
    return opened;
  }

  /** Lets go of every stream, which another thread's table has from now on. */
  handOver(): Pick<ChannelHandover, 'nextIds'> {
    this.streams.clear();
    for (const { waiting } of this.acceptQueues) waiting.clear();
    return { nextIds: this.series.map(({ nextId }) => nextId) };
  }

  takeOver({ nextIds, streams }: ChannelHandover): void {
    for (const id of nextIds) this.seriesOf(id).nextId = id;
    for (const handover of streams) {
      const { id, announced } = handover;
      if (id > LAST_FIXED_STREAM) this.seriesOf(id).openCount++;
      const stream = this.create(id, announced);
      stream.takeOver(handover);
      if (!announced) this.queueForAccept(stream);
    }
  }

  onSenderFailed(stream: ChannelStream): void {
    if (!carriesRequests(stream.id)) this.resetCount++;
    this.events.onSenderFailed(stream);
  }

  onQuiet(): void {
    if (--this.sendingCount === 0) this.events.onAllSent();
  }

  onRetired(stream: ChannelStream): void {
    if (stream.id <= LAST_FIXED_STREAM) return;
    const series = this.seriesOf(stream.id);
    this.streams.delete(stream.id);
    series.openCount--;
    this.events.onRetired(stream, series === this.ownSeries(classOf(stream.id)));
  }

  private queueForAccept(stream: ChannelStream): void {
    this.acceptQueues[classOf(stream.id)].add(stream);
    this.events.onOpened(stream);
  }

  private seriesOf(id: number): Series {
    return this.series[id % ID_STEP];
  }

  private createNext(series: Series, announced: boolean): ChannelStream {
    const id = series.nextId;
    series.nextId += ID_STEP;
    series.openCount++;
    return this.create(id, announced);
  }

  private create(id: number, announced: boolean): ChannelStream {
    const stream = new ChannelStream(id, this.context, this, announced);
    this.streams.set(id, stream);
    this.sendingCount++;
    this.events.onCreated(stream);
    return stream;
  }
}
