import { type Deadline, watchDeadline } from '../base/deadline.js';
import { asShardwireError, ShardwireError } from '../base/errors.js';
import type { StreamChannel } from '../channel/channel.js';
import { Chunk } from '../channel/payload.js';
import type { ChannelStream, Upstream } from '../channel/stream.js';
import { destroyedHere } from '../channel/stream-errors.js';
import { LAST_FIXED_STREAM } from '../channel/stream-ids.js';
import { Block } from '../memory/block.js';
import { Change, CloseMode, CURSOR_BYTES, type Mailroom } from '../native/mailroom.js';
import { AbortReason } from '../wire/abort.js';
import { Ending, endingOf, errorOf, inboundEndingOf, isFailure, KeyClass, keyOf, look, QUEUE_BYTES } from './mail.js';

export interface RelayHost {
  /** Runs an action whose fault is to fail this connection alone. */
  guarded(action: () => void): void;
  /** Runs it soon, once all that threads have said so far has been heard. */
  afterNews(action: () => void): void;
  /** To be called for each piece of work, so that the shard gets its rounds. */
  step(): void;
  readonly channel: Pick<StreamChannel, 'deliveryFailures' | 'failure'>;
}

/** Joins one stream of the hub's channel to its two queues in the mailroom. */
export class Relay implements Upstream {
  /** A thread has ended it, though its queue says otherwise. */
  isEnded = false;
  private readonly outKey: number;
  private readonly inKey: number;
  /** The batch that the sender is at. It stays in the queue until it has left, so that it holds threads back. */
  private passingBytes = 0;
  private passedBytes = 0;
  /** Each waits until `passedBytes` has reached its count. */
  private readonly flushes = new Set<{ readonly atBytes: number; readonly start: () => void }>();
  private draining = false;
  /** A thread has left it unfinished. */
  private isUnfinished = false;
  /** No thread will read what still arrives. */
  private isDeserted = false;
  /** They wait until the queue is closed, and has been passed on. Undefined from then on. */
  private closers: (() => void)[] | undefined = [];
  /** No more will arrive, so holding it back would only keep it from the readers. */
  private isComplete = false;

  constructor(
    private readonly room: Mailroom,
    readonly stream: ChannelStream,
    private readonly host: RelayHost,
  ) {
    this.outKey = keyOf(stream.id, KeyClass.Outbound);
    this.inKey = keyOf(stream.id, KeyClass.Inbound);
    stream.front.role.claim(
      {
        keepsMessages: false,
        isInternal: true,
        take: (message) => this.post(message),
        finish: (cause) => this.finish(cause),
      },
      false,
    );
    stream.upstream = this;
  }

  afterBuffered(action: () => void): void {
    this.host.step();
    if (this.closers) this.closers.push(action);
    else action();
  }

  refresh(): void {
    this.host.step();
    this.passOn();
    this.takeIn();
  }

  /** Resolves when the peer holds all that is in the queue now. */
  flush(deadline: Deadline): Promise<void> {
    const atBytes = this.passedBytes + look(this.room, this.outKey, Change.None).bytes;
    return new Promise((resolve, reject) => {
      const start = (): void => {
        stopWatching();
        resolve(this.stream.sender.flush(deadline));
      };
      const flush = { atBytes, start };
      const stopWatching = watchDeadline(
        deadline,
        () => `stream ${this.stream.id} to be passed on`,
        (error) => {
          this.flushes.delete(flush);
          reject(error);
        },
      );
      this.flushes.add(flush);
      this.startFlushes(this.stream.sender.failure ? Infinity : this.passedBytes);
    });
  }

  onSenderFailed(cause: ShardwireError): void {
    const { room, outKey, stream } = this;
    const ending = endingOf(cause, stream);
    // Closed before it is looked at, so that no message comes in between.
    room.close(outKey, ending, CloseMode.Keep);
    const state = look(room, outKey, Change.None);
    const hadMessages = state.bytes > 0 || state.isHeld;
    if (ending === Ending.FailedAtPeer && hadMessages) this.host.channel.deliveryFailures.add(stream.id, cause);
    room.close(outKey, ending, CloseMode.Drop);
    this.startFlushes(Infinity);
  }

  /** Moves all that has arrived into the mailroom. */
  complete(): void {
    this.host.step();
    this.isComplete = true;
    this.takeIn();
  }

  /** A thread has gone that had opened the stream, or had a Duplex on it. */
  desert(): void {
    this.isUnfinished = true;
    this.isDeserted = this.stream.id > LAST_FIXED_STREAM;
    this.room.close(this.outKey, Ending.ThreadLeft, CloseMode.Keep);
    this.refresh();
  }

  erase(): void {
    this.room.erase(this.outKey, true);
    this.room.erase(this.inKey, true);
  }

  /** Gives the stream's sender what threads have sent, as fast as that leaves. */
  private passOn(): void {
    const { room, outKey, stream } = this;
    // Looked at first, so that all that came before a close is taken below.
    const { ending } = look(room, outKey, Change.None);
    if (isFailure(ending)) return this.abandon(ending);
    while (stream.sender.isEmpty && !stream.sender.failure) {
      if (this.passingBytes > 0) room.pop(outKey);
      this.startFlushes((this.passedBytes += this.passingBytes));
      const batch = room.front(outKey);
      this.passingBytes = batch ? batch.byteLength - CURSOR_BYTES : 0;
      if (!batch && ending === Ending.Ended) this.end(ending);
      else if (!batch && ending) this.host.afterNews(() => this.end(ending));
      if (!batch) return;
      stream.sender.sendRecords(Chunk.over(new Block(batch), CURSOR_BYTES));
    }
    this.passOnAfterDrain();
  }

  private takeIn(): void {
    const { role } = this.stream.front;
    const { bytes, ending, isHeld } = look(this.room, this.inKey, Change.None);
    if (ending === Ending.Destroyed) this.stream.receiver.discard(destroyedHere(this.stream.id));
    // Without a receiver, messages wait within the stream's credit.
    const isWanted = isHeld && (bytes < QUEUE_BYTES || look(this.room, this.inKey, Change.Popped).bytes < QUEUE_BYTES);
    role.setDemand(isWanted || this.isComplete || this.isDeserted);
    role.catchUp();
  }

  private post(message: Uint8Array): void {
    if (this.isDeserted) return;
    try {
      if (this.room.append(this.inKey, message, true) >= QUEUE_BYTES) this.takeIn();
    } catch (cause) {
      const error = new ShardwireError('ERR_NO_RESOURCES', asShardwireError(cause).message);
      this.stream.fail(error);
      this.stream.receiver.discard(error);
    }
  }

  private finish(cause: ShardwireError | undefined): void {
    const { room, inKey, stream } = this;
    this.host.step();
    // A failed connection is for the hub to announce.
    if (cause && cause === this.host.channel.failure) return;
    const dropsUnread = stream.receiver.role.isStopped && cause?.code === 'ERR_RESET';
    room.close(inKey, inboundEndingOf(stream, cause), dropsUnread ? CloseMode.DropIfFirst : CloseMode.Keep);
  }

  /** The queue has been closed, and the sender has passed on all of it. */
  private end(ending: Ending): void {
    const { stream, closers = [] } = this;
    const isEnded = ending === Ending.Ended || this.isEnded;
    if (isEnded) stream.end();
    else if (this.isUnfinished) stream.abort(AbortReason.ThreadExit);
    this.closers = undefined;
    for (const action of closers) action();
    // The reset goes behind the last word, so the peer keeps what was sent.
    const isDestroyed = look(this.room, this.inKey, Change.None).ending === Ending.Destroyed;
    if (isDestroyed || (this.isDeserted && !isEnded)) stream.destroy(destroyedHere(stream.id));
  }

  private abandon(ending: Ending): void {
    const { stream } = this;
    if (ending === Ending.Destroyed) stream.destroy(destroyedHere(stream.id));
    else if (ending > Ending.Destroyed) stream.fail(errorOf(ending, stream.id));
    this.startFlushes(Infinity);
  }

  private passOnAfterDrain(): void {
    if (this.draining) return;
    this.draining = true;
    this.stream.sender.drain(undefined).then(
      () => {
        this.draining = false;
        if (!this.stream.isRetired) this.host.guarded(() => this.passOn());
      },
      () => this.startFlushes(Infinity),
    );
  }

  private startFlushes(passedBytes: number): void {
    for (const flush of this.flushes) {
      if (flush.atBytes > passedBytes) return;
      this.flushes.delete(flush);
      flush.start();
    }
  }
}
