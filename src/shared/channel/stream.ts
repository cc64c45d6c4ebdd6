import { ShardwireError } from '../base/errors.js';
import { Kind } from '../wire/fragment.js';
import type { ChannelContext, StreamEvents } from './context.js';
import type { StreamHandover } from './handover.js';
import { Receiver } from './receiver.js';
import { ReceiverRole } from './receiver-role.js';
import { Sender } from './sender.js';
import { type StreamBack, StreamFront } from './stream-front.js';

/** What a stream tells the table that it is in. */
export interface StreamOwner {
  /** Closing waits for every stream's last word. */
  onLastSent(): void;
  onPeerReset(stream: ChannelStream): void;
  /** Nothing more about it will be sent or received, but for a Reset. */
  onRetired(stream: ChannelStream): void;
}

/** Each side's last word on a stream is End or Reset. The stream is retired when both have said theirs. */
export class ChannelStream implements StreamBack, StreamEvents {
  readonly sender: Sender;
  readonly receiver: Receiver;
  front: StreamFront;
  /** By the peer. */
  wasReset = false;
  private lastSent = false;
  private lastReceived = false;
  private resetSent = false;

  constructor(
    readonly id: number,
    private readonly context: ChannelContext,
    private readonly owner: StreamOwner,
    /** The answer to a Reset waits for this, or a peer could pile up streams that nobody has asked for. */
    private announced: boolean,
  ) {
    this.sender = new Sender(id, context, this);
    this.receiver = new Receiver(id, context, this);
    this.front = this.newFront();
  }

  get isRetired(): boolean {
    return this.lastSent && this.lastReceived;
  }

  end(): void {
    if (this.wasReset) this.announce();
    this.sender.end();
  }

  abandon(cause: ShardwireError): void {
    // Once both sides have ended it, the peer has lost nothing, and what was sent may still be flushed.
    if (!this.isRetired) {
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
    this.noteLastReceived();
    this.receiver.onEnd();
  }

  /** If the peer had ended its side, what it sent is complete, and stays readable. */
  onPeerReset(): void {
    const cause = new ShardwireError('ERR_RESET', `Stream ${this.id} was reset by the peer.`);
    this.wasReset = true;
    this.sender.fail(cause);
    this.owner.onPeerReset(this);
    if (this.announced && !this.lastSent) this.sendReset();
    if (this.lastReceived) return;
    this.noteLastReceived();
    this.receiver.discard(cause);
  }

  onOwnClose(): void {
    this.front.afterBuffered(() => this.front.end());
  }

  /** The peer's close ends this side too. */
  onPeerClose(cause: ShardwireError): void {
    this.onPeerEnd();
    if (this.wasReset) this.announce();
    this.front.afterBuffered(() => this.sender.end(cause));
  }

  onConnectionFailed(cause: ShardwireError): void {
    this.sender.fail(cause);
    this.receiver.cutShort(cause);
    if (this.lastReceived) this.front.duplex?.failAfterEnd(cause);
  }

  onEndSent(): void {
    if (this.lastSent) return;
    this.lastSent = true;
    if (this.lastReceived) this.retire();
    this.owner.onLastSent();
  }

  /** Gives away the application's side, so that nothing more is delivered to it from here. */
  detachFront(): StreamFront {
    const { front } = this;
    this.receiver.role = new ReceiverRole(this.id, this.receiver);
    this.front = this.newFront();
    return front;
  }

  describe(): Omit<StreamHandover, 'sender' | 'partial'> {
    const { id, lastSent, lastReceived, resetSent, wasReset, announced } = this;
    return { id, lastSent, lastReceived, resetSent, wasReset, announced, isDiscarding: this.receiver.isDiscarding };
  }

  takeOver(handover: StreamHandover): void {
    const cause = new ShardwireError('ERR_RESET', `Stream ${this.id} was reset.`);
    this.resetSent = handover.resetSent;
    this.wasReset = handover.wasReset;
    this.lastReceived = handover.lastReceived;
    this.sender.takeOver(handover.sender, handover.lastSent);
    if (this.resetSent || this.wasReset) this.sender.fail(cause);
    if (handover.partial) this.receiver.takeOver(handover.partial);
    if (handover.isDiscarding) this.receiver.discard(cause);
    else if (this.lastReceived) this.receiver.onEnd();
    if (handover.lastSent) this.onEndSent();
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

  private newFront(): StreamFront {
    const { limits, outbound } = this.context;
    return new StreamFront(this.id, this, this.receiver.role, limits.maxMessageBytes, outbound.writer);
  }
}
