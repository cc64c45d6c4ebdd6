import type { Duplex } from 'node:stream';
import { isAsyncFunction } from 'node:util/types';
import { checkFunction } from '../base/checks.js';
import { checkDeadline, type Deadline } from '../base/deadline.js';
import { invalidArgument, ShardwireError } from '../base/errors.js';
import { Kind } from '../wire/fragment.js';
import type { Data, Stream } from './api.js';
import type { ChannelContext, StreamEvents } from './context.js';
import { StreamDuplex } from './duplex.js';
import type { FragmentWriter } from './fragment-writer.js';
import { MessageIterator } from './message-iterator.js';
import { toMessage } from './payload.js';
import { Receiver } from './receiver.js';
import { Sender } from './sender.js';

/** What a stream tells the table that it is in. */
export interface StreamOwner {
  /** Closing waits for every stream's last word. */
  onLastSent(): void;
  /** Nothing more about it will be sent or received, but for a Reset. */
  onRetired(stream: ChannelStream): void;
}

/** Each side's last word on a stream is End or Reset. The stream is retired when both have said theirs. */
export class ChannelStream implements Stream, StreamEvents {
  readonly sender: Sender;
  readonly receiver: Receiver;
  private lastSent = false;
  private lastReceived = false;
  private resetSent = false;
  private wasReset = false;
  /** The application has called `end` or `close`, so sending is its mistake. */
  private endedHere = false;
  /** The answer to a Reset waits for this, or a peer could pile up streams that nobody has asked for. */
  private announced: boolean;
  private duplex: StreamDuplex | undefined = undefined;
  private readonly maxMessageBytes: number;
  private readonly writer: FragmentWriter;

  constructor(
    readonly id: number,
    private readonly context: ChannelContext,
    private readonly owner: StreamOwner,
    announced: boolean,
  ) {
    this.sender = new Sender(id, context, this);
    this.receiver = new Receiver(id, context, this);
    this.announced = announced;
    this.writer = context.outbound.writer;
    this.maxMessageBytes = context.limits.maxMessageBytes;
  }

  get queuedBytes(): number {
    return this.sender.queuedBytes;
  }

  get ended(): Promise<ShardwireError | undefined> {
    return this.receiver.ended;
  }

  send(data: Data): boolean {
    if (this.writer.packing === this.sender && data instanceof Uint8Array) {
      const { length } = data;
      if (length > 0 && length <= this.maxMessageBytes && this.writer.pack(data)) return true;
    }
    this.checkNotEnded();
    return this.sender.send(toMessage(data));
  }

  async write(data: Data, options?: Deadline): Promise<void> {
    checkDeadline(options);
    this.checkNotEnded();
    const waiting = this.sender.write(toMessage(data), options);
    if (waiting) await waiting;
  }

  async drain(options?: Deadline): Promise<void> {
    checkDeadline(options);
    await this.sender.drain(options);
  }

  async flush(options?: Deadline): Promise<void> {
    checkDeadline(options);
    await this.sender.flush(options);
  }

  onMessage(handler: (message: Buffer) => void): void {
    checkFunction('handler', handler);
    this.receiver.claim({ keepsMessages: true, take: handler as (message: Uint8Array) => void }, true);
  }

  onView(handler: (view: Uint8Array) => void): void {
    checkFunction('handler', handler);
    if (isAsyncFunction(handler)) {
      throw invalidArgument(
        'handler',
        'synchronous, as a view does not outlive it (onMessage has no such limit)',
        handler,
      );
    }
    this.receiver.claim({ keepsMessages: false, take: handler }, true);
  }

  [Symbol.asyncIterator](): AsyncIterableIterator<Buffer, undefined> {
    return new MessageIterator(this.receiver);
  }

  toDuplex(): Duplex {
    return (this.duplex = new StreamDuplex(this, this.receiver, this.maxMessageBytes));
  }

  pause(): void {
    this.receiver.setPaused(true);
  }

  resume(): void {
    this.receiver.setPaused(false);
  }

  end(): void {
    this.endedHere = true;
    if (this.wasReset) this.announce();
    this.sender.end();
  }

  destroy(): void {
    this.abandon(new ShardwireError('ERR_RESET', `Stream ${this.id} was destroyed by this side.`));
  }

  // The rest is for the channel and the two halves.

  abandon(cause: ShardwireError): void {
    // Once both sides have ended it, the peer has lost nothing, and what was sent may still be flushed.
    if (!(this.lastSent && this.lastReceived)) {
      this.sender.fail(cause);
      this.sendReset();
    }
    this.receiver.discard(cause);
  }

  announce(): void {
    this.announced = true;
    if (this.wasReset && !this.lastSent) this.sendReset();
  }

  get isReceiving(): boolean {
    return !this.lastReceived;
  }

  onPeerEnd(): void {
    if (this.lastReceived) return;
    this.receiver.onEnd();
    this.noteLastReceived();
  }

  /** If the peer had ended its side, what it sent is complete, and stays readable. */
  onPeerReset(): void {
    const cause = new ShardwireError('ERR_RESET', `Stream ${this.id} was reset by the peer.`);
    this.wasReset = true;
    this.sender.fail(cause);
    if (this.announced && !this.lastSent) this.sendReset();
    if (this.lastReceived) return;
    this.noteLastReceived();
    this.receiver.discard(cause);
  }

  onOwnClose(): void {
    if (!this.duplex?.endAfterWrites()) this.end();
  }

  /** The peer's close ends this side too. */
  onPeerClose(cause: ShardwireError): void {
    this.onPeerEnd();
    if (this.wasReset) this.announce();
    if (!this.duplex?.endAfterWrites()) this.sender.end(cause);
  }

  onConnectionFailed(cause: ShardwireError): void {
    this.sender.fail(cause);
    this.receiver.cutShort(cause);
    if (this.lastReceived) this.duplex?.failAfterEnd(cause);
  }

  onEndSent(): void {
    if (this.lastSent) return;
    this.lastSent = true;
    if (this.lastReceived) this.retire();
    this.owner.onLastSent();
  }

  private noteLastReceived(): void {
    this.lastReceived = true;
    if (this.lastSent) this.retire();
  }

  private retire(): void {
    this.receiver.consumeIfAbandoned();
    this.owner.onRetired(this);
  }

  private sendReset(): void {
    if (this.resetSent) return;
    this.resetSent = true;
    this.context.outbound.sendControl(Kind.Reset, this.id);
    this.onEndSent();
  }

  private checkNotEnded(): void {
    if (this.endedHere)
      throw new ShardwireError('ERR_CLOSED', `Cannot send on stream ${this.id} after end() or close().`);
  }
}
