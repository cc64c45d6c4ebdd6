import { checkFunction, checkInteger } from '../base/checks.js';
import type { Deadline } from '../base/deadline.js';
import { Deferred } from '../base/deferred.js';
import { ShardwireError } from '../base/errors.js';
import { queueMicrotask, setTimeout } from '../base/timers.js';
import type { Channel, RemoteRegion, Stream } from '../channel/api.js';
import { AcceptQueue } from '../channel/accept-queue.js';
import { OneSided } from '../channel/regions/one-sided.js';
import type { StreamFront } from '../channel/stream-front.js';
import { LAST_FIXED_STREAM, LAST_NUMBERED_STREAM } from '../channel/stream-ids.js';
import { MAX_OPENED_STREAMS, tooManyStreams } from '../channel/stream-table.js';
import type { ExpectRegion } from '../link/peer-memory.js';
import { Layout } from '../memory/layout.js';
import { addon } from '../native/addon.js';
import { Change, CloseMode, type Mailroom } from '../native/mailroom.js';
import {
  COMMANDS_KEY,
  describeRoom,
  Ending,
  ENDINGS_KEY,
  KeyClass,
  keyOf,
  look,
  OUTCOME_KEY,
  ownerOf,
} from './mail.js';
import { Say } from './notes.js';
import { NO_STREAM, Post } from './post.js';
import { type Invitation, SharedState } from './shared-state.js';
import { SharedStream } from './shared-stream.js';

/** How long a closed connection's unread messages are kept for a thread that has nothing but a handle. */
const KEEP_UNREAD_MS = 60_000;

/** Only the mailroom refers to a channel that waits, and weakly, so that a closed one can be collected. */
const inUse = new Set<SharedChannel>();

function newsListener(channel: WeakRef<SharedChannel>): () => void {
  return () => channel.deref()?.readNews();
}

/** One thread's use of a shared connection. It reaches the link through the hub, which runs in the shard's worker. */
export class SharedChannel implements Channel {
  readonly room: Mailroom;
  readonly post: Post;
  readonly state: SharedState;
  private readonly oneSided: OneSided;
  private readonly streams = new Map<number, SharedStream>();
  private readonly announcer: AcceptQueue<number>;
  private readonly closing = new Deferred<ShardwireError | undefined>();
  private isOver = false;
  private closedHere = false;
  private departure: ShardwireError | undefined = undefined;

  /** The engine thread founds the room, and brings its own `oneSided`. */
  constructor(
    { room, stateBuffer, limits, isConnectingSide }: Invitation,
    oneSided: OneSided | { expectRegion: ExpectRegion | undefined },
  ) {
    this.state = new SharedState(new Layout(stateBuffer));
    this.room = new addon.Mailroom(room, false, newsListener(new WeakRef(this)));
    this.post = new Post(this.room, this.state, limits, isConnectingSide, (id) => this.announce(id));
    this.announcer = new AcceptQueue((id) => this.streamOf(id).front, this.post.deferred);
    this.oneSided = oneSided instanceof OneSided ? oneSided : new OneSided(this.post, oneSided.expectRegion);
    inUse.add(this);
    this.post.readAnswers();
    this.followConnection();
  }

  get closed(): Promise<ShardwireError | undefined> {
    return this.closing.promise;
  }

  stream(id = 0): Stream {
    return this.fixedStream(checkInteger('id', id, 0, LAST_NUMBERED_STREAM));
  }

  openStream(): Stream {
    if (this.closedHere) throw new ShardwireError('ERR_CLOSED', 'Cannot open a stream after close().');
    if (this.departure) throw this.departure;
    if (this.state.countOpenStream(1) >= MAX_OPENED_STREAMS) {
      this.state.countOpenStream(-1);
      throw tooManyStreams();
    }
    this.post.tell(Say.Opening, 0);
    const id = this.state.takeStreamId();
    this.post.tell(Say.Open, id);
    return this.streamOf(id).front;
  }

  openRegion(key: Uint8Array, options?: Deadline): Promise<RemoteRegion> {
    return this.oneSided.open(key, options);
  }

  /** Frees this thread's roles, and aborts the streams that it has left unfinished. What it has sent is still delivered. */
  async leave(): Promise<void> {
    await this.afterBuffered(() => undefined);
    if (this.departure) return;
    for (const stream of this.streams.values()) stream.refresh();
    const cause = (this.departure = new ShardwireError('ERR_CLOSED', 'This thread has disposed of the channel.'));
    for (const stream of this.streams.values()) this.part(stream, cause);
    this.room.leave();
    this.finish(cause);
    inUse.delete(this);
  }

  // The rest is for the engine thread, and for the mailroom.

  /** Either side has begun to close it, or it has failed. */
  get isEnding(): boolean {
    return this.isOver || Boolean(look(this.room, COMMANDS_KEY, Change.Closed).ending);
  }

  get hasFailed(): boolean {
    return look(this.room, COMMANDS_KEY, Change.Closed).ending === Ending.ConnectionFailed;
  }

  fixedStream(id: number): Stream {
    return this.streamOf(id).front;
  }

  onStream(handler: (stream: Stream) => void): void {
    checkFunction('handler', handler);
    this.post.tell(Say.Accept, 0);
    this.announcer.setHandler(handler);
  }

  announce(id: number): void {
    this.announcer.add(id);
  }

  adopt(front: StreamFront): void {
    const stream = new SharedStream(front.id, this.post, front);
    this.streams.set(front.id, stream);
    queueMicrotask(() => this.refresh(front.id));
  }

  /** Stops every stream, for all threads, and has the hub close the connection as the shared state says. */
  beginClose(): void {
    if (this.closedHere) return;
    this.closedHere = true;
    this.post.tellEnding(Say.Close, NO_STREAM);
    const ended = this.afterBuffered((stream) => stream.close());
    this.oneSided.refuse(new ShardwireError('ERR_CLOSED', 'Cannot use a region after close().'));
    void Promise.all([ended, this.oneSided.idle()]).then(() => closeOutbound(this.room, Ending.ClosedHere));
  }

  readNews(): void {
    if (this.departure) return;
    for (const key of this.room.takeNews()) {
      if (key === this.post.answersKey) this.post.readAnswers();
      else if (key === COMMANDS_KEY || key === OUTCOME_KEY) this.followConnection();
      else this.refresh(ownerOf(key));
    }
  }

  private streamOf(id: number): SharedStream {
    let stream = this.streams.get(id);
    if (stream) return stream;
    this.streams.set(id, (stream = new SharedStream(id, this.post)));
    if (this.departure) this.part(stream, this.departure);
    else if (this.closedHere) stream.close();
    this.refresh(id);
    if (id <= LAST_FIXED_STREAM && stream.sender.ending && !stream.reader.ending) this.post.tellEnding(Say.Use, id);
    return stream;
  }

  private afterBuffered(action: (stream: SharedStream) => void): Promise<unknown> {
    const each = (stream: SharedStream): Promise<void> =>
      new Promise((resolve) => {
        stream.front.afterBuffered(() => {
          action(stream);
          resolve();
        });
      });
    return Promise.all([...this.streams.values()].map(each));
  }

  private part({ sender, reader }: SharedStream, cause: ShardwireError): void {
    sender.leave(cause);
    reader.leave(cause);
  }

  private refresh(id: number): void {
    const stream = this.streams.get(id);
    if (!stream || this.departure) return;
    stream.refresh();
    if (stream.sender.ending === Ending.ConnectionFailed && stream.reader.ending === Ending.Ended) {
      stream.front.duplex?.failAfterEnd(this.post.errorOf(Ending.ConnectionFailed, id));
    }
    if (id <= LAST_FIXED_STREAM || !stream.isOver) return;
    stream.reader.keepRest();
    stream.sender.leave();
    this.streams.delete(id);
    for (const keyClass of [KeyClass.Outbound, KeyClass.Inbound]) this.room.erase(keyOf(id, keyClass), false);
    this.post.tell(Say.Forget, id);
  }

  private followConnection(): void {
    const { ending } = look(this.room, COMMANDS_KEY, Change.Closed);
    if (ending) {
      this.oneSided.refuse(this.post.errorOf(ending, NO_STREAM));
      // A Duplex lets the close through once it has passed on what it holds now.
      void this.afterBuffered(() => undefined);
    }
    if (this.isOver || !look(this.room, OUTCOME_KEY, Change.Closed).ending) return;
    this.post.readAnswers();
    this.finish(this.state.outcome);
    this.room.keepAlive(false);
    // News that came with the end may still be on its way.
    for (const [id, { reader }] of [...this.streams]) {
      reader.catchUp();
      this.refresh(id);
    }
    if (describeRoom(this.room).unreadBytes > 0) setTimeout(() => inUse.delete(this), KEEP_UNREAD_MS).unref();
    else inUse.delete(this);
  }

  private finish(cause: ShardwireError | undefined): void {
    this.isOver = true;
    this.post.finish(cause);
    this.oneSided.fail(cause ?? new ShardwireError('ERR_CLOSED', 'The connection has closed.'));
    // Once the caller has had handlers catch up.
    queueMicrotask(() => void this.post.deferred.idle().then(() => this.closing.resolve(cause)));
  }
}

/** No thread can send, or give a command, any more. */
export function closeOutbound(room: Mailroom, ending: Ending): void {
  room.closeClass(KeyClass.Outbound, ending, CloseMode.Keep);
  room.close(COMMANDS_KEY, ending, CloseMode.Keep);
}

/** Tells every thread that the connection is over. Its outcome has been recorded, and all that arrived is in the room. */
export function closeRoom(room: Mailroom, state: SharedState, peerHasFinished: boolean): void {
  const failed = state.outcome !== undefined;
  if (failed) room.closeClass(KeyClass.Outbound, Ending.ConnectionFailed, CloseMode.Drop);
  closeOutbound(room, failed ? Ending.ConnectionFailed : Ending.ClosedByPeer);
  const closed = peerHasFinished ? Ending.FinishedByPeer : Ending.ClosedByPeer;
  room.closeClass(KeyClass.Inbound, failed ? Ending.ConnectionFailed : closed, CloseMode.Keep);
  room.close(ENDINGS_KEY, Ending.Ended, CloseMode.Keep);
  room.close(OUTCOME_KEY, Ending.Ended, CloseMode.Keep);
}
