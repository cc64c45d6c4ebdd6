import { protocolError, ShardwireError, throwLater } from '../base/errors.js';
import { Kind } from '../wire/fragment.js';
import type { Stream } from './api.js';
import type { ChannelContext } from './context.js';
import { ChannelStream, type StreamOwner } from './stream.js';

export const LAST_NUMBERED_STREAM = 65_535;
/** For each side. */
const MOST_OPENED_STREAMS = 65_536;

export interface TableEvents {
  /** Brings a new stream to the state that the connection is in. */
  onCreated(stream: ChannelStream): void;
  onAllSent(): void;
}

/** The streams that one side opens. The connecting side's ids are even, the other's odd. */
class Series {
  openCount = 0;
  constructor(public nextId: number) {}
}

/** A connection's streams by id. Numbered ones stay for good; opened ones leave when they are retired. */
export class StreamTable implements StreamOwner {
  private readonly streams = new Map<number, ChannelStream>();
  private readonly own: Series;
  private readonly peers: Series;
  private sendingCount = 0;
  private handler: ((stream: Stream) => void) | undefined = undefined;
  private readonly unannounced = new Set<ChannelStream>();

  constructor(
    private readonly context: ChannelContext,
    private readonly events: TableEvents,
    isConnectingSide: boolean,
  ) {
    this.own = new Series(LAST_NUMBERED_STREAM + (isConnectingSide ? 1 : 2));
    this.peers = new Series(LAST_NUMBERED_STREAM + (isConnectingSide ? 2 : 1));
  }

  /** Whether every stream has sent its last word. */
  get allSent(): boolean {
    return this.sendingCount === 0;
  }

  all(): ChannelStream[] {
    return [...this.streams.values()];
  }

  numbered(id: number): ChannelStream {
    return this.streams.get(id) ?? this.create(id, true);
  }

  /** For an id from the peer. Undefined if that stream has been retired. */
  find(id: number): ChannelStream | undefined {
    if (id <= LAST_NUMBERED_STREAM) return this.numbered(id);
    const stream = this.streams.get(id);
    if (!stream && id >= this.seriesOf(id).nextId) throw protocolError(`it used stream ${id}, which nobody opened`);
    return stream;
  }

  open(): ChannelStream {
    if (this.own.openCount === MOST_OPENED_STREAMS) {
      const advice =
        'A stream is open until the peer has taken it with onStream, and both sides have ended it or one destroyed it.';
      throw new ShardwireError('ERR_NO_RESOURCES', `Cannot open more than ${MOST_OPENED_STREAMS} streams. ${advice}`);
    }
    this.context.outbound.sendControl(Kind.Open, this.own.nextId);
    return this.createNext(this.own, true);
  }

  onPeerOpen(id: number): void {
    if (id !== this.peers.nextId) throw protocolError(`it opened stream ${id} when ${this.peers.nextId} was next`);
    if (this.peers.openCount === MOST_OPENED_STREAMS || this.unannounced.size === MOST_OPENED_STREAMS) {
      throw protocolError(`it opened more than ${MOST_OPENED_STREAMS} streams`);
    }
    this.unannounced.add(this.createNext(this.peers, false));
    this.announce();
  }

  setHandler(handler: (stream: Stream) => void): void {
    this.handler = handler;
    if (this.unannounced.size > 0) queueMicrotask(() => this.announce());
  }

  onLastSent(): void {
    if (--this.sendingCount === 0) this.events.onAllSent();
  }

  onRetired({ id }: ChannelStream): void {
    if (id <= LAST_NUMBERED_STREAM) return;
    this.streams.delete(id);
    this.seriesOf(id).openCount--;
  }

  private announce(): void {
    const { handler, unannounced } = this;
    if (!handler) return;
    for (const stream of unannounced) {
      unannounced.delete(stream);
      stream.announce();
      try {
        handler(stream);
      } catch (thrown) {
        throwLater(thrown);
      }
    }
  }

  private seriesOf(id: number): Series {
    return id % 2 === this.own.nextId % 2 ? this.own : this.peers;
  }

  private createNext(series: Series, announced: boolean): ChannelStream {
    const id = series.nextId;
    series.nextId += 2;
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
