import { type Deadline, watchDeadline } from '../../../shared/base/deadline.js';
import { protocolError } from '../../../shared/base/errors.js';
import { List, ListItem } from '../../../shared/base/list.js';
import { UNMATCHED_WINDOW_BYTES } from '../../../shared/wire/group.js';
import type { RankTransport } from './rank-transport.js';

class Send extends ListItem {
  /** Takes the message back from the connection. Only a send with a deadline has one. */
  withdrawal: AbortController | undefined = undefined;

  constructor(
    readonly parts: readonly Uint8Array[],
    readonly chargeBytes: number,
    readonly settle: (error?: Error) => void,
  ) {
    super();
  }
}

/**
 * The sends on one stream to one rank, and their credit. Both outlast a connection. One message is written at a time,
 * so one that a closing connection refuses still goes ahead of the rest on the next.
 */
export class RankSendQueue {
  /** Resolves when the sends so far have settled. */
  idle: Promise<void> = Promise.resolve();
  private readonly queue = new List<Send>();
  private outstandingBytes = 0;
  private writing: Send | undefined = undefined;
  private isRunning = false;
  private wake: (() => void) | undefined = undefined;

  constructor(
    private readonly rank: number,
    private readonly stream: number,
    private readonly transport: RankTransport,
  ) {}

  send(parts: readonly Uint8Array[], chargeBytes: number, deadline: Deadline | undefined): Promise<void> {
    return new Promise((resolve, reject) => {
      const send: Send = new Send(parts, chargeBytes, (error) => {
        stopWatching();
        this.queue.remove(send);
        this.wake?.();
        if (error) reject(error);
        else resolve();
      });
      if (deadline) send.withdrawal = new AbortController();
      const stopWatching = watchDeadline(
        deadline,
        () => this.describeWait(),
        (error) => (send === this.writing ? send.withdrawal?.abort(error) : send.settle(error)),
      );
      this.queue.push(send);
      if (!this.isRunning) this.idle = this.run();
    });
  }

  grant(byteCount: number): void {
    if (byteCount > this.outstandingBytes) throw protocolError('it returned credit that was not taken');
    this.outstandingBytes -= byteCount;
    this.wake?.();
  }

  /** A send that is being written is left to its connection to settle. */
  rejectWaiting(cause: Error): void {
    const { queue } = this;
    while (queue.last && queue.last !== this.writing) queue.last.settle(cause);
  }

  private async run(): Promise<void> {
    const { queue, transport } = this;
    this.isRunning = true;
    for (let send = queue.first; send; send = queue.first) {
      if (this.outstandingBytes >= UNMATCHED_WINDOW_BYTES) await this.change();
      else if (transport.isOpen) await this.write(send);
      else
        await Promise.race([this.change(), transport.open()]).catch((error: unknown) =>
          this.rejectWaiting(error as Error),
        );
    }
    this.isRunning = false;
  }

  private change(): Promise<void> {
    return new Promise((resolve) => (this.wake = resolve));
  }

  private async write(send: Send): Promise<void> {
    const signal = send.withdrawal?.signal;
    // Charged first: the receiver may match it before the write has settled.
    this.outstandingBytes += send.chargeBytes;
    this.writing = send;
    let failure: Error | undefined;
    const isSent = await this.transport.write(this.stream, send.parts, signal && { signal }).catch((error: unknown) => {
      failure = error as Error;
    });
    this.writing = undefined;
    if (isSent) {
      send.settle();
      return;
    }
    this.outstandingBytes -= send.chargeBytes;
    if (signal?.aborted) send.settle(signal.reason as Error);
    else if (failure) send.settle(failure);
  }

  private describeWait(): string {
    if (this.writing) return `room on the connection to rank ${this.rank}`;
    if (this.outstandingBytes < UNMATCHED_WINDOW_BYTES) return `a connection to rank ${this.rank}`;
    return `rank ${this.rank} to receive some of the ${this.outstandingBytes} bytes that it holds unmatched`;
  }
}
