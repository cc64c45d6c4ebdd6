import type { ShardwireError } from '../base/errors.js';
import { closedUnfinished } from '../channel/stream-errors.js';
import { type StreamBack, StreamFront } from '../channel/stream-front.js';
import { isOpenedByPeer } from '../channel/stream-ids.js';
import { Ending, isFailure } from './mail.js';
import { MailReader } from './mail-reader.js';
import { MailSender } from './mail-sender.js';
import { Say } from './notes.js';
import type { Post } from './post.js';

const STREAM_FAILURES: readonly unknown[] = ['ERR_RESET', 'ERR_QUEUE_FULL', 'ERR_NO_RESOURCES'];

/** A stream of a shared connection, in one thread. */
export class SharedStream implements StreamBack {
  readonly front: StreamFront;
  readonly sender: MailSender;
  readonly reader: MailReader;
  private isEnded = false;
  /** This thread's own close has come first, so an `end` no longer finishes it. */
  private isClosed = false;
  /** Both sides have ended it, so nothing can cut it short. */
  private isComplete = false;
  private hasRejected = false;

  /** With a `front`, it takes over from the back that that has had. */
  constructor(
    private readonly id: number,
    private readonly post: Post,
    front?: StreamFront,
  ) {
    this.sender = new MailSender(id, post, (cause) => this.front.role.failure.abort(cause));
    this.reader = new MailReader(id, post, front?.role);
    this.front = front ?? new StreamFront(id, this, this.reader.role, post.limits.maxMessageBytes);
    this.front.moveTo(this);
  }

  /** Both of its queues have been closed, and all that was sent has left. */
  get isOver(): boolean {
    return this.sender.isOver && this.reader.ending !== Ending.None;
  }

  end(): void {
    if (this.isClosed) return;
    this.isEnded = true;
    this.sender.close(Ending.Ended);
  }

  /** For this side's close. The hub decides whether that finishes the stream. */
  close(): void {
    this.isClosed = true;
    this.front.forbidSending();
    this.sender.close(Ending.ClosedHere);
  }

  destroy(cause: ShardwireError): void {
    const { sender, reader } = this;
    sender.refresh();
    if (isFailure(sender.ending)) this.post.tellEnding(Say.Rejected, this.id);
    if (!this.isOver && !(sender.ending === Ending.Ended && reader.ending === Ending.Ended))
      this.front.role.failure.abort(cause);
    sender.fail(cause);
    reader.destroy(cause);
  }

  requireEnd(): void {
    this.post.tellEnding(Say.Duplex, this.id);
  }

  onRejected(error: unknown): void {
    const { code } = error as Partial<ShardwireError>;
    const { sender, reader, post } = this;
    if ([sender.ending, reader.ending].includes(Ending.ConnectionFailed) && code === post.state.outcome?.code) {
      post.state.clear();
    } else if (!this.hasRejected && STREAM_FAILURES.includes(code)) {
      this.hasRejected = true;
      post.tellEnding(Say.Rejected, this.id);
    }
  }

  refresh(): void {
    const { sender, reader, front } = this;
    sender.refresh();
    const cause = this.isComplete ? undefined : this.whyUnfinished();
    if (cause) front.role.failure.abort(cause);
    reader.refresh();
    this.isComplete ||= Boolean(cause) || (this.isOver && sender.ending === Ending.Ended);
  }

  private whyUnfinished(): ShardwireError | undefined {
    const { ending } = this.sender;
    if (isFailure(ending) || ending === Ending.ThreadLeft) return this.sender.refusal;
    if (this.isEnded) return undefined;
    const isAnswer = isOpenedByPeer(this.id, this.post.isConnectingSide);
    if (ending === Ending.ClosedByPeer && isAnswer) return this.sender.refusal;
    return ending === Ending.ClosedHere && (isAnswer || this.front.duplex) ? closedUnfinished(this.id) : undefined;
  }
}
