import { type Deadline, Waiters, watchDeadline } from '../base/deadline.js';
import type { ShardwireError } from '../base/errors.js';
import { keepableMessage, lentBytesOf } from '../channel/lent-views.js';
import { bufferChanged, byteLengthOf, type Message } from '../channel/payload.js';
import { cannotQueue, QueueLimit } from '../channel/queue-limit.js';
import type { Sending } from '../channel/stream-front.js';
import { Change, CloseMode } from '../native/mailroom.js';
import { recordBytes } from '../wire/record.js';
import { Ending, endingOf, isFailure, KeyClass, keyOf, look, QUEUE_BYTES } from './mail.js';
import { Say } from './notes.js';
import type { Post } from './post.js';

interface PendingWrite {
  readonly message: Message;
  readonly messageBytes: number;
  readonly settle: (error?: Error) => void;
}

/** A shared stream's sending half in one thread. A message is copied whole into the hub's queue, in one step. */
export class MailSender implements Sending {
  /** Known to be so; the queue may have been closed since it was last looked at. */
  ending = Ending.None;
  /** The queue is closed and empty. Until then, a reset may still drop what was sent. */
  isOver = false;
  private readonly key: number;
  private readonly writes = new Set<PendingWrite>();
  private readonly drainers = new Waiters();
  private readonly limit: QueueLimit;
  private pendingBytes = 0;
  /** Of lent views, which the writes that wait could not borrow. */
  private copiedBytes = 0;
  /** What this thread has added since it last saw the queue below its limit, and at most what the queue still holds. */
  private excessBytes = 0;
  private isFull = false;
  private hasRefused = false;
  private isLeft = false;
  /** Fuller than the code says, where this thread caused it. */
  private cause: ShardwireError | undefined = undefined;

  constructor(
    private readonly id: number,
    private readonly post: Post,
    private readonly onFailure: (cause: ShardwireError) => void,
  ) {
    this.key = keyOf(id, KeyClass.Outbound);
    this.limit = new QueueLimit(id, post.limits.maxQueuedBytes);
  }

  get queuedBytes(): number {
    if (this.isFull) this.refresh();
    return this.excessBytes + this.pendingBytes;
  }

  send(message: Message, messageBytes: number): boolean {
    this.passOnWrites(true);
    if (this.isFull) this.refresh();
    const size = recordBytes(messageBytes);
    const overflow = this.limit.check(this.excessBytes, size, messageBytes);
    if (overflow) this.fail(overflow);
    if (!this.append(message)) return false;
    if (this.isFull) this.excessBytes += size;
    return !this.isFull;
  }

  write(message: Message, messageBytes: number, deadline: Deadline | undefined): Promise<void> | undefined {
    if (this.isFull) this.refresh();
    if (!this.isFull && this.writes.size === 0) return this.append(message) ? undefined : Promise.reject(this.refusal);
    const lentBytes = lentBytesOf(message);
    const overflow = lentBytes > 0 && this.limit.check(this.copiedBytes, lentBytes, messageBytes);
    if (overflow) {
      this.fail(overflow);
      return Promise.reject(overflow);
    }
    this.copiedBytes += lentBytes;
    return new Promise((resolve, reject) => {
      const settle = (error?: Error): void => {
        stopWatching();
        this.writes.delete(pending);
        this.pendingBytes -= recordBytes(messageBytes);
        this.copiedBytes -= lentBytes;
        if (error) reject(error);
        else resolve();
      };
      const pending = { message: lentBytes > 0 ? keepableMessage(message) : message, messageBytes, settle };
      const stopWatching = watchDeadline(deadline, () => `room on stream ${this.id}`, settle);
      this.writes.add(pending);
      this.pendingBytes += recordBytes(messageBytes);
    });
  }

  drain(deadline: Deadline | undefined): Promise<void> {
    this.refresh();
    if (this.ending > Ending.Ended || isFailure(this.ending) || this.hasRefused) return Promise.reject(this.refusal);
    return this.isFull ? this.drainers.wait(deadline, () => `stream ${this.id} to drain`) : Promise.resolve();
  }

  async flush(deadline: Deadline | undefined): Promise<void> {
    this.passOnWrites(true);
    this.refresh();
    if (this.hasRefused || isFailure(this.ending)) throw this.refusal;
    const wasAnswered = await this.post.flush(this.id, deadline);
    // A clean close has stood in for the answer, and says nothing of a stream that was reset meanwhile.
    if (!wasAnswered) this.refresh();
    if (!wasAnswered && isFailure(this.ending)) throw this.refusal;
  }

  setUnfinished(unfinished: boolean): void {
    if (!this.isLeft) this.post.room.hold(this.key, unfinished);
  }

  /** Passes on the writes that wait, and then closes the queue for every thread. */
  close(ending: Ending): void {
    this.passOnWrites(true);
    if (this.isLeft) return;
    this.post.room.close(this.key, ending, CloseMode.Keep);
    this.refresh();
    if (ending === Ending.Ended && this.ending !== ending && !this.hasRefused) this.post.tellEnding(Say.End, this.id);
  }

  /** What was sent before an `end` is complete, and is still delivered. */
  fail(cause: ShardwireError): void {
    if (this.isLeft) return;
    const ending = endingOf(cause);
    this.post.room.close(this.key, ending, CloseMode.DropIfFirst);
    if (look(this.post.room, this.key, Change.None).ending === ending) this.onFailure((this.cause = cause));
    this.refresh();
  }

  /** The mailroom is not touched again. */
  leave(cause?: ShardwireError): void {
    this.passOnWrites(true);
    this.isLeft = true;
    this.cause ??= cause;
    this.ending ||= Ending.ClosedHere;
    this.isFull = false;
    this.excessBytes = 0;
    this.drainers.settle();
  }

  refresh(): void {
    if (this.isLeft) return;
    do {
      const { bytes, ending } = look(
        this.post.room,
        this.key,
        this.isFull ? Change.Popped | Change.Closed : Change.Closed,
      );
      this.ending = ending;
      this.isOver = ending !== Ending.None && bytes === 0;
      this.isFull &&= bytes >= QUEUE_BYTES && !isFailure(ending);
      this.excessBytes = this.isFull ? Math.min(this.excessBytes, bytes) : 0;
    } while (this.passOnWrites(this.ending !== Ending.None) && this.isFull);
    if (!this.isFull) this.drainers.settle(isFailure(this.ending) ? this.refusal : undefined);
  }

  get refusal(): ShardwireError {
    return this.cause ?? this.post.errorOf(this.ending, this.id);
  }

  /** Unless `regardless`, only while there is room. True if it passed any on. */
  private passOnWrites(regardless: boolean): boolean {
    const { writes } = this;
    const count = writes.size;
    if (count === 0) return false;
    for (const { message, messageBytes, settle } of writes) {
      if (this.isFull && !regardless) break;
      if (byteLengthOf(message) !== messageBytes) settle(bufferChanged());
      else settle(this.append(message) ? undefined : this.refusal);
    }
    return writes.size < count;
  }

  /** False if the queue is closed. */
  private append(message: Message): boolean {
    if (!this.isLeft && this.tryAppend(message)) return true;
    if (this.hasRefused) return false;
    this.hasRefused = true;
    if (this.ending === Ending.ClosedByPeer) this.post.tellEnding(Say.Refused, this.id);
    this.onFailure(this.refusal);
    return false;
  }

  private tryAppend(message: Message): boolean {
    let result: number;
    try {
      result = this.post.room.append(this.key, message, true);
    } catch (cause) {
      this.fail(cannotQueue(this.id, byteLengthOf(message), cause));
      return false;
    }
    if (result < 0) this.ending = -result;
    else this.isFull = result >= QUEUE_BYTES;
    return result >= 0;
  }
}
