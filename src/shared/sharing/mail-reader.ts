import type { ShardwireError } from '../base/errors.js';
import { viewWasDetached } from '../channel/lent-views.js';
import { MessageCopier } from '../channel/message-memory.js';
import { callHandler, type MessageSource, ReceiverRole } from '../channel/receiver-role.js';
import { abortedByPeer } from '../channel/stream-errors.js';
import { LAST_FIXED_STREAM } from '../channel/stream-ids.js';
import { Block } from '../memory/block.js';
import { Change, CloseMode, CURSOR_BYTES } from '../native/mailroom.js';
import { AbortReason } from '../wire/abort.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes } from '../wire/record.js';
import { Ending, KeyClass, keyOf, look, takeBatch } from './mail.js';
import type { Post } from './post.js';

/**
 * A shared stream's receiving half in one thread. Messages stay in the mailroom until they are delivered, and a batch's
 * first word says how far that has got. So whenever the role passes to another thread, nothing is lost or repeated.
 */
export class MailReader implements MessageSource {
  readonly role: ReceiverRole;
  ending = Ending.None;
  private readonly key: number;
  private readonly copier: MessageCopier;
  private batch: Block | undefined = undefined;
  /** Set once this reader has left the mailroom: all that it still has to deliver. */
  private kept: Block[] | undefined = undefined;
  private cause: ShardwireError | undefined = undefined;
  private delivering = false;

  constructor(
    private readonly id: number,
    private readonly post: Post,
    role: ReceiverRole | undefined,
  ) {
    this.key = keyOf(id, KeyClass.Inbound);
    this.copier = new MessageCopier(post.memory);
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
    const { role } = this;
    if (this.delivering) return;
    this.delivering = true;
    try {
      if (role.flowing) role.inContext(() => this.deliver());
    } finally {
      this.delivering = false;
    }
    if (role.flowing && role.mustYield) this.post.deferred.defer(this);
    // A consumer that has had its fill is told of the end when it asks again, or by news.
    else if (!this.batch) this.refresh();
  }

  refresh(): void {
    const { role, kept } = this;
    let isEmpty = !this.batch && kept?.length === 0;
    if (!kept) {
      const state = look(this.post.room, this.key, role.flowing ? Change.Filled | Change.Closed : Change.Closed);
      this.ending = state.ending;
      if (state.ending === Ending.FinishedByPeer) {
        this.ending = this.id <= LAST_FIXED_STREAM ? Ending.Ended : Ending.ClosedByPeer;
      }
      isEmpty = state.bytes === 0;
      if (isEmpty) this.setBatch(undefined);
    }
    if (this.ending !== Ending.None && this.ending !== Ending.Ended) role.cutShort((this.cause ??= this.explain()));
    if (isEmpty && this.ending !== Ending.None && !this.delivering) role.finish(this.cause);
    else if (!isEmpty && role.flowing) role.catchUpSoon();
  }

  /** Drops what waits, for every thread. A stream that has been read to its end stays so. */
  destroy(cause: ShardwireError): void {
    const state = this.kept ? undefined : look(this.post.room, this.key, Change.None);
    const hasUnread = state ? state.bytes > 0 : this.batch !== undefined || this.kept?.length !== 0;
    if (!hasUnread && !this.delivering && (state?.ending ?? this.ending) !== Ending.None) return;
    if (state) this.post.room.close(this.key, Ending.Destroyed, CloseMode.Drop);
    this.stop(cause);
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
    this.stop(this.cause ?? cause);
  }

  private stop(cause: ShardwireError): void {
    this.ending = Ending.Destroyed;
    this.cause = cause;
    this.role.stop();
    this.kept &&= [];
    this.setBatch(undefined);
    this.refresh();
  }

  private explain(): ShardwireError {
    const { ending, id } = this;
    if (ending === Ending.ClosedByPeer) return abortedByPeer(id, AbortReason.Closing);
    return ending === Ending.ThreadLeft ? abortedByPeer(id, AbortReason.ThreadExit) : this.post.errorOf(ending, id);
  }

  private deliver(): void {
    const { role } = this;
    while (role.flowing && role.consumer && !role.mustYield) {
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
      callHandler(take, message);
      role.clock.tick();
      if (this.batch?.bytes.length === 0) this.destroy(viewWasDetached());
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
