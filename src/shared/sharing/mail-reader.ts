import type { ShardwireError } from '../base/errors.js';
import { queueMicrotask, setImmediate } from '../base/timers.js';
import { MessageCopier, viewWasDetached } from '../channel/message-memory.js';
import { hand, type MessageSource, ReceiverRole } from '../channel/receiver-role.js';
import { Block } from '../memory/block.js';
import { Change, CloseMode, CURSOR_BYTES } from '../native/mailroom.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes } from '../wire/record.js';
import { Ending, isFailure, KeyClass, keyOf, look, takeBatch } from './mail.js';
import type { Post } from './post.js';

/** The hub can refill the queue as fast as it is read, so after this much the event loop gets a turn. */
const TURN_BYTES = 1024 * 1024;

/**
 * A shared stream's receiving half in one thread. Messages stay in the mailroom until they are delivered, and a batch's
 * first word says how far that has got. So whenever the role passes to another thread, nothing is lost or repeated.
 */
export class MailReader implements MessageSource {
  readonly role: ReceiverRole;
  ending = Ending.None;
  private readonly key: number;
  private readonly copier = new MessageCopier();
  private batch: Block | undefined = undefined;
  /** Set once this reader has left the mailroom: all that it still has to deliver. */
  private kept: Block[] | undefined = undefined;
  private cause: ShardwireError | undefined = undefined;
  private delivering = false;
  private turnBytes = 0;

  constructor(
    private readonly id: number,
    private readonly post: Post,
    role: ReceiverRole | undefined,
  ) {
    this.key = keyOf(id, KeyClass.Inbound);
    this.role = role ?? new ReceiverRole(id, this);
    this.role.source = this;
    if (this.role.consumer) this.hold(true);
  }

  hold(holds: boolean): boolean {
    if (this.kept) return true;
    this.setBatch(undefined);
    return this.post.room.hold(this.key, holds);
  }

  catchUp(): void {
    if (this.delivering || this.turnBytes >= TURN_BYTES) return;
    this.delivering = true;
    try {
      this.deliver();
    } finally {
      this.delivering = false;
    }
    if (this.turnBytes >= TURN_BYTES) setImmediate(() => this.nextTurn());
    // A consumer that has had its fill is told of the end when it asks again, or by news.
    else if (!this.batch) this.refresh();
  }

  /** For a connection that is over, whose queues no longer fill. */
  catchUpFully(): void {
    this.turnBytes = -Infinity;
    this.catchUp();
  }

  refresh(): void {
    const { role, kept } = this;
    let isEmpty = !this.batch && kept?.length === 0;
    if (!kept) {
      const state = look(this.post.room, this.key, role.flowing ? Change.Filled | Change.Closed : Change.Closed);
      this.ending = state.ending;
      isEmpty = state.bytes === 0;
      if (isEmpty) this.setBatch(undefined);
    }
    if (isFailure(this.ending)) role.cutShort((this.cause ??= this.post.errorOf(this.ending, this.id)));
    if (isEmpty && this.ending !== Ending.None && !this.delivering) role.finish(this.cause);
    else if (!isEmpty && role.flowing) queueMicrotask(() => this.catchUp());
  }

  /** Drops what waits, for every thread. A stream that has been read to its end stays so. */
  fail(ending: Ending, cause: ShardwireError): void {
    const state = this.kept ? undefined : look(this.post.room, this.key, Change.None);
    const hasUnread = state ? state.bytes > 0 : this.batch !== undefined || this.kept?.length !== 0;
    if (!hasUnread && !this.delivering && (state?.ending ?? this.ending) !== Ending.None) return;
    if (state) this.post.room.close(this.key, ending, CloseMode.Drop);
    this.stop(ending, cause);
  }

  /** For a closed queue that no other thread reads: takes the rest along, and does not touch the mailroom again. */
  keepRest(): void {
    const kept: Block[] = [];
    for (let batch; (batch = takeBatch(this.post.room, this.key));) kept.push(batch);
    this.setBatch(undefined);
    this.kept = kept;
  }

  /** Leaves the rest to other threads, and does not touch the mailroom again. */
  leave(cause: ShardwireError): void {
    if (this.kept) return;
    this.kept = [];
    this.stop(Ending.Destroyed, this.cause ?? cause);
  }

  private stop(ending: Ending, cause: ShardwireError): void {
    this.ending = ending;
    this.cause = cause;
    this.role.stop();
    this.kept &&= [];
    this.setBatch(undefined);
    this.refresh();
  }

  private nextTurn(): void {
    this.turnBytes = 0;
    this.catchUp();
  }

  private deliver(): void {
    const { role } = this;
    while (role.flowing && role.consumer && this.turnBytes < TURN_BYTES) {
      const batch = this.batch ?? this.nextBatch();
      if (!batch) return;
      const { keepsMessages, take } = role.consumer;
      const { buffer, bytes, words } = batch;
      const at = CURSOR_BYTES + (words[0] >>> 0);
      // Its last reader was terminated between the next two steps.
      if (at === bytes.length) {
        this.dropBatch();
        continue;
      }
      const messageBytes = messageBytesAt(words, at);
      const start = at + RECORD_HEADER_BYTES;
      const message = keepsMessages
        ? this.copier.copy(batch, start, messageBytes, bytes.length)
        : new Uint8Array(buffer, start, messageBytes);
      const size = recordBytes(messageBytes);
      words[0] += size;
      if (at + size === bytes.length) this.dropBatch();
      this.turnBytes += size;
      hand(take, message);
      if (this.batch?.bytes.length === 0) this.fail(Ending.Destroyed, viewWasDetached());
    }
  }

  private nextBatch(): Block | undefined {
    const buffer = this.kept ? undefined : this.post.room.front(this.key);
    this.setBatch(buffer ? new Block(buffer) : this.kept?.shift());
    return this.batch;
  }

  private dropBatch(): void {
    if (!this.kept) this.post.room.pop(this.key);
    this.setBatch(undefined);
  }

  private setBatch(batch: Block | undefined): void {
    this.batch = batch;
    this.copier.reset();
  }
}
