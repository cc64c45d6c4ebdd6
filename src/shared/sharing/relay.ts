import { type Deadline, watchDeadline } from '../base/deadline.js';
import { asShardwireError, ShardwireError } from '../base/errors.js';
import { Chunk } from '../channel/payload.js';
import type { ChannelStream } from '../channel/stream.js';
import { Block } from '../memory/block.js';
import { Change, CloseMode, CURSOR_BYTES, type Mailroom } from '../native/mailroom.js';
import { Ending, endingOf, errorOf, isFailure, KeyClass, keyOf, look, QUEUE_BYTES } from './mail.js';

/** Joins one stream of the hub's channel to its two queues in the mailroom. */
export class Relay {
  private readonly outKey: number;
  private readonly inKey: number;
  /** The batch that the sender is at. It stays in the queue until it has left, so that it holds threads back. */
  private passingBytes = 0;
  private passedBytes = 0;
  /** Each waits until `passedBytes` has reached its count. */
  private readonly flushes = new Set<{ readonly atBytes: number; readonly start: () => void }>();
  private draining = false;
  /** No thread will read what still arrives. */
  private isDeserted = false;
  /** No more will arrive, so holding it back would only keep it from the readers. */
  private isComplete = false;

  constructor(
    private readonly room: Mailroom,
    readonly stream: ChannelStream,
    /** Runs an action whose fault is to fail this connection alone. */
    private readonly guarded: (action: () => void) => void,
    /** To be called for each piece of work, so that the shard gets its rounds. */
    private readonly step: () => void,
  ) {
    this.outKey = keyOf(stream.id, KeyClass.Outbound);
    this.inKey = keyOf(stream.id, KeyClass.Inbound);
    stream.front.role.claim(
      { keepsMessages: false, take: (message) => this.post(message), finish: (cause) => this.finish(cause) },
      false,
    );
    // A close reaches the stream through its queue, behind what threads have sent.
    stream.front.afterBuffered = step;
  }

  refresh(): void {
    this.step();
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

  onPeerReset(): void {
    this.room.close(this.outKey, Ending.ResetByPeer, CloseMode.Drop);
    this.startFlushes(Infinity);
  }

  /** Moves all that has arrived into the mailroom. */
  complete(): void {
    this.step();
    this.isComplete = true;
    this.takeIn();
  }

  /** The one thread that had the stream has gone. */
  desert(): void {
    this.isDeserted = true;
    this.room.close(this.outKey, Ending.Ended, CloseMode.Keep);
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
    while (stream.sender.queuedBytes === 0 && !stream.sender.failure) {
      if (this.passingBytes > 0) room.pop(outKey);
      this.startFlushes((this.passedBytes += this.passingBytes));
      const batch = room.front(outKey);
      this.passingBytes = batch ? batch.byteLength - CURSOR_BYTES : 0;
      if (!batch) return ending ? this.end() : undefined;
      stream.sender.sendRecords(Chunk.over(new Block(batch), CURSOR_BYTES));
    }
    this.passOnAfterDrain();
  }

  private takeIn(): void {
    const { role } = this.stream.front;
    const { bytes, ending, isHeld } = look(this.room, this.inKey, Change.None);
    if (ending >= Ending.Destroyed) this.stream.receiver.discard(errorOf(ending, this.stream.id));
    // Without a receiver, messages wait within the stream's credit.
    const isWanted = isHeld && (bytes < QUEUE_BYTES || look(this.room, this.inKey, Change.Popped).bytes < QUEUE_BYTES);
    role.setHungry(isWanted || this.isComplete || this.isDeserted);
    role.catchUp();
  }

  private post(message: Uint8Array): void {
    if (this.isDeserted) return;
    try {
      if (this.room.append(this.inKey, message, true) >= QUEUE_BYTES) this.takeIn();
    } catch (cause) {
      this.stream.abandon(new ShardwireError('ERR_NO_RESOURCES', asShardwireError(cause).message));
    }
  }

  private finish(cause: ShardwireError | undefined): void {
    const { room, inKey, stream } = this;
    this.step();
    if (!cause) return room.close(inKey, Ending.Ended, CloseMode.Keep);
    // A failed connection is for the hub to announce.
    if (!stream.receiver.isDiscarding) return;
    const ending = stream.wasReset ? Ending.ResetByPeer : endingOf(cause);
    room.close(inKey, ending, CloseMode.DropIfFirst);
    room.close(this.outKey, ending, CloseMode.DropIfFirst);
  }

  /** A stream that was destroyed after its end is reset behind that end. */
  private end(): void {
    this.stream.end();
    const { ending } = look(this.room, this.inKey, Change.None);
    if (ending >= Ending.Destroyed) this.abandon(ending);
  }

  private abandon(ending: Ending): void {
    if (ending >= Ending.Destroyed) this.stream.abandon(errorOf(ending, this.stream.id));
    this.startFlushes(Infinity);
  }

  private passOnAfterDrain(): void {
    if (this.draining) return;
    this.draining = true;
    this.stream.sender.drain(undefined).then(
      () => {
        this.draining = false;
        if (!this.stream.isRetired) this.guarded(() => this.passOn());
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
