import type { ShardwireError } from '../base/errors.js';
import { type StreamBack, StreamFront } from '../channel/stream-front.js';
import { Ending, endingOf } from './mail.js';
import { MailReader } from './mail-reader.js';
import { MailSender } from './mail-sender.js';
import type { Post } from './post.js';

/** A stream of a shared connection, in one thread. */
export class SharedStream implements StreamBack {
  readonly front: StreamFront;
  readonly sender: MailSender;
  readonly reader: MailReader;

  /** With a `front`, it takes over from the back that that has had. */
  constructor(id: number, post: Post, front?: StreamFront) {
    this.sender = new MailSender(id, post, (cause) => this.abandon(cause));
    this.reader = new MailReader(id, post, front?.role);
    this.front = front ?? new StreamFront(id, this, this.reader.role, post.limits.maxMessageBytes);
    this.front.moveTo(this);
  }

  /** Both of its queues have been closed, and all that was sent has left. */
  get isOver(): boolean {
    return this.sender.isOver && this.reader.ending !== Ending.None;
  }

  end(): void {
    this.sender.close(Ending.Ended);
  }

  abandon(cause: ShardwireError): void {
    this.sender.fail(endingOf(cause), cause);
    this.reader.fail(endingOf(cause), cause);
  }

  refresh(): void {
    this.sender.refresh();
    this.reader.refresh();
  }
}
