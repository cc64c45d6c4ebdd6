import { markAsUntransferable } from 'node:worker_threads';
import { asShardwireError, messageOf, protocolError, ShardwireError } from '../base/errors.js';
import { List } from '../base/list.js';
import { type Block, copyBytes } from '../memory/block.js';
import { Kind } from '../wire/fragment.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes } from '../wire/record.js';
import type { Traffic } from './api.js';
import type { ChannelContext, StreamEvents } from './context.js';
import type { PartialMessage } from './handover.js';
import { Account, type InboundCredit } from './inbound-credit.js';
import { allocateBorrowed, allocateOwned, lend, MessageCopier, recycle, viewWasDetached } from './message-memory.js';
import { Chunk } from './payload.js';
import { payloadOfPairs, type Pull } from './pull.js';
import { type Consumer, countHandlers, hand, type MessageSource, ReceiverRole } from './receiver-role.js';
import { RecordScanner } from './record-scanner.js';

/** A message that spans fragments. */
interface Assembly {
  readonly message: Uint8Array;
  readonly borrowed: boolean;
  /** Of the record, not counting its header. */
  filledBytes: number;
}

const abandoned = new FinalizationRegistry<{ credit: InboundCredit; account: Account }>(({ credit, account }) =>
  credit.consumed(account, account.waitingBytes),
);

/** The receiving half of a stream. It delivers in place when it can, and otherwise sets the bytes aside. */
export class Receiver implements MessageSource {
  role: ReceiverRole;
  /** Set when no more will arrive. */
  outcome: { readonly cause: ShardwireError | undefined } | undefined = undefined;
  private readonly account: Account;
  private readonly scanner: RecordScanner;
  private readonly backlog = new List<Chunk>();
  private readonly copier = new MessageCopier();
  private assembly: Assembly | undefined = undefined;
  /** While it is set, `assembly` is the message being read from the peer's memory. */
  private pull: Pull | undefined = undefined;
  private delivering = false;

  constructor(
    id: number,
    private readonly context: ChannelContext,
    private readonly events: StreamEvents,
  ) {
    this.role = new ReceiverRole(id, this);
    this.account = new Account(id);
    this.scanner = new RecordScanner(context.limits.maxMessageBytes, context.traffic);
  }

  get isDiscarding(): boolean {
    return this.account.isDiscarding;
  }

  /** Delivers what was set aside, for as long as the consumer wants it. */
  catchUp(): void {
    if (this.delivering) return;
    const { backlog } = this;
    try {
      for (let chunk = backlog.first; chunk && this.role.flowing; chunk = backlog.first) {
        chunk.start = this.deliver(chunk.block, chunk.start, chunk.end);
        if (chunk.remainingBytes > 0 || !backlog.has(chunk)) break;
        backlog.remove(chunk);
        this.copier.reset();
      }
    } catch (error) {
      this.discard(asShardwireError(error));
      this.context.fail(asShardwireError(error));
    }
    this.settle();
  }

  /** Returns how many messages this completed. */
  onData(block: Block, offset: number, length: number): number {
    const { scanner, context } = this;
    const end = offset + length;
    this.checkNotPulling();
    const countBefore = context.traffic.messagesReceived;
    context.credit.arrived(this.account, length);
    const inPlace = this.role.flowing && !this.backlog.first;
    // Whole records are checked and counted as they are delivered, which saves a pass over them.
    let at = inPlace && scanner.arrivedBytes === 0 ? this.deliverWhole(block, offset, end, context.traffic) : offset;
    scanner.scan(block.words, at, end);
    if (inPlace) {
      at = this.deliver(block, at, end);
      this.copier.reset();
    }
    if (this.isDiscarding) this.consumeAll();
    else if (at < end) this.setAside(block, at, end - at);
    if (this.outcome) this.settle();
    return context.traffic.messagesReceived - countBefore;
  }

  /** Takes the offer only if the message is wanted now. Otherwise it comes as Data, within the stream's credit. */
  onPull(pull: Pull): void {
    this.checkNotPulling();
    if (this.scanner.arrivedBytes > 0)
      throw protocolError(`it offered a message within another, on stream ${this.account.id}`);
    this.scanner.check(pull.messageBytes);
    if (this.role.flowing && this.role.consumer && !this.backlog.first)
      this.allocate(pull.messageBytes, this.role.consumer);
    this.pull = pull;
    this.continuePull();
  }

  continuePull(): void {
    const { pull, assembly, context } = this;
    if (!pull) return;
    const isWanted = assembly && this.role.flowing && !this.backlog.first;
    if (isWanted && context.peerMemory && pull.step(context.peerMemory, assembly.message)) {
      context.pulls.continueNextTurn(this);
      return;
    }
    const { pulledBytes } = pull;
    if (assembly && pulledBytes > 0) assembly.filledBytes = pulledBytes;
    // With a backlog, it is an earlier message's.
    else if (!this.backlog.first) this.assembly = undefined;
    this.answerPull(pull, pulledBytes);
  }

  /** Forgets the part of a message that has arrived. */
  onCancel(): void {
    const { backlog, scanner, pull } = this;
    if (pull) {
      this.assembly = undefined;
      this.answerPull(pull, 0);
    }
    let excess = scanner.arrivedBytes;
    scanner.arrivedBytes = 0;
    for (let chunk = backlog.last; chunk && excess > 0; chunk = backlog.last) {
      const cut = Math.min(excess, chunk.remainingBytes);
      chunk.end -= cut;
      excess -= cut;
      this.context.credit.consumed(this.account, cut);
      if (chunk.remainingBytes === 0) backlog.remove(chunk);
    }
    if (excess > 0) this.assembly = undefined;
    this.copier.reset();
  }

  onEnd(): void {
    this.checkNotPulling();
    if (this.scanner.arrivedBytes > 0) throw protocolError(`it ended stream ${this.account.id} in mid-message`);
    this.outcome ??= { cause: undefined };
    this.settle();
  }

  /** No more will arrive. The whole messages that have stay readable. */
  cutShort(cause: ShardwireError): void {
    if (this.outcome) return;
    this.outcome = { cause };
    this.role.cutShort(cause);
    this.settle();
  }

  /** Drops what waits and all that follows, and gives its credit back. */
  discard(cause: ShardwireError): void {
    const losesMessages = this.backlog.first !== undefined || this.delivering;
    this.account.isDiscarding = true;
    this.role.stop();
    while (this.backlog.shift());
    this.consumeAll();
    if (losesMessages) this.outcome = undefined;
    this.cutShort(cause);
  }

  /** For when the connection lets go of the stream. If the application does too, nobody else can return its credit. */
  consumeIfAbandoned(): void {
    if (!this.backlog.first) return;
    abandoned.register(this, { credit: this.context.credit, account: this.account });
  }

  /** For a receiver whose role is free. Gives up its whole messages, and returns the one that has begun to arrive. */
  handOver(take: Consumer['take']): PartialMessage | undefined {
    const { scanner } = this;
    this.continuePull();
    this.role.claim({ keepsMessages: false, take }, true);
    this.catchUp();
    this.role.release();
    if (scanner.arrivedBytes === 0) return undefined;
    const arrivedBytes = scanner.arrivedBytes - RECORD_HEADER_BYTES;
    const start = this.assembly && new Uint8Array(this.assembly.message.subarray(0, arrivedBytes));
    return { messageBytes: scanner.messageBytes, arrivedBytes, start };
  }

  takeOver({ messageBytes, arrivedBytes, start }: PartialMessage): void {
    this.scanner.skip(messageBytes, arrivedBytes);
    if (!start) return;
    this.assembly = { message: allocateBorrowed(messageBytes), borrowed: true, filledBytes: arrivedBytes };
    this.assembly.message.set(start);
  }

  /** For records that have been scanned. Returns the offset that it got to. */
  private deliver(block: Block, offset: number, end: number): number {
    let at = offset;
    while (at < end && this.role.flowing && this.role.consumer) {
      if (this.assembly) {
        at = this.assemble(this.assembly, this.role.consumer, block, at, end);
        continue;
      }
      const next = this.deliverWhole(block, at, end, undefined);
      at = next > at ? next : this.beginAssembly(this.role.consumer, block, at);
    }
    return at;
  }

  /** The loop that runs per message. It stops at a record that goes past `end`, and returns the offset. */
  private deliverWhole(block: Block, offset: number, end: number, traffic: Traffic | undefined): number {
    const { role } = this;
    const { consumer } = role;
    if (!consumer) return offset;
    const { words } = block;
    const { keepsMessages, take } = consumer;
    const longest = Math.min(this.context.limits.maxMessageBytes, end - offset);
    let at = offset;
    let messages = 0;
    let totalBytes = 0;
    this.setDelivering(true);
    try {
      while (at < end && role.flowing && role.consumer === consumer && words.length > 0) {
        const messageBytes = messageBytesAt(words, at);
        if (messageBytes > longest) break;
        const start = at + RECORD_HEADER_BYTES;
        const next = at + recordBytes(messageBytes);
        if (next > end) break;
        at = next;
        messages++;
        totalBytes += messageBytes;
        hand(
          take,
          keepsMessages ? this.copier.copy(block, start, messageBytes, end) : lend(block, start, messageBytes),
        );
      }
    } finally {
      this.setDelivering(false);
    }
    if (at < end && words.length === 0) throw viewWasDetached();
    if (traffic) {
      traffic.messagesReceived += messages;
      traffic.bytesReceived += totalBytes;
    }
    this.context.credit.consumed(this.account, at - offset);
    return at;
  }

  private beginAssembly(consumer: Consumer, { words }: Block, at: number): number {
    // Checked again: over shm the peer can change a length after the scan.
    const messageBytes = this.scanner.check(messageBytesAt(words, at));
    this.context.credit.consumed(this.account, RECORD_HEADER_BYTES);
    this.allocate(messageBytes, consumer);
    return at + RECORD_HEADER_BYTES;
  }

  private allocate(messageBytes: number, { keepsMessages }: Consumer): void {
    try {
      const message = keepsMessages ? allocateOwned(messageBytes) : allocateBorrowed(messageBytes);
      this.assembly = { message, borrowed: !keepsMessages, filledBytes: 0 };
    } catch (cause) {
      const problem = `Cannot hold a message of ${messageBytes} bytes on stream ${this.account.id}: ${messageOf(cause)}.`;
      this.events.abandon(new ShardwireError('ERR_NO_RESOURCES', problem, { cause }));
    }
  }

  private answerPull({ messageBytes, refused }: Pull, pulledBytes: number): void {
    const { outbound, pulls } = this.context;
    this.pull = undefined;
    if (pulledBytes > 0) this.scanner.skip(messageBytes, pulledBytes);
    pulls.bytesPulled += pulledBytes;
    outbound.sendControl(Kind.Pulled, this.account.id, payloadOfPairs([[pulledBytes, Number(refused)]]));
  }

  private checkNotPulling(): void {
    if (this.pull) throw protocolError(`it went on with stream ${this.account.id} before its offer was answered`);
  }

  private assemble(assembly: Assembly, { take }: Consumer, { bytes }: Block, at: number, end: number): number {
    const { message, filledBytes } = assembly;
    const missingBytes = recordBytes(message.length) - RECORD_HEADER_BYTES - filledBytes;
    const takenBytes = Math.min(missingBytes, end - at);
    copyBytes(message, filledBytes, bytes, at, Math.min(takenBytes, message.length - filledBytes));
    assembly.filledBytes += takenBytes;
    this.context.credit.consumed(this.account, takenBytes);
    if (takenBytes === missingBytes) {
      this.assembly = undefined;
      this.setDelivering(true);
      hand(take, message);
      this.setDelivering(false);
      if (assembly.borrowed) recycle(message);
    }
    return at + takenBytes;
  }

  private setAside({ bytes }: Block, offset: number, byteCount: number): void {
    let chunk = this.backlog.last;
    if (!chunk || chunk.spareBytes < byteCount) {
      chunk = Chunk.withRoom(byteCount, chunk);
      // Handlers get views of it.
      markAsUntransferable(chunk.block.buffer);
      this.backlog.push(chunk);
    }
    chunk.appendBytes(bytes, offset, byteCount);
  }

  private consumeAll(): void {
    this.context.credit.consumed(this.account, this.account.waitingBytes);
  }

  private setDelivering(delivering: boolean): void {
    this.delivering = delivering;
    countHandlers(delivering ? 1 : -1);
  }

  /** Tells of the end, once the last message has been delivered. */
  private settle(): void {
    const { outcome } = this;
    if (!outcome || this.delivering) return;
    // A discarded stream may go on arriving, and the scanner must stay in step with it.
    if (outcome.cause && !this.isDiscarding) this.onCancel();
    if (this.backlog.first) return;
    this.assembly = undefined;
    this.role.finish(outcome.cause);
  }
}
