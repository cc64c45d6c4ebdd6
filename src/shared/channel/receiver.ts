import { asShardwireError, messageOf, protocolError, ShardwireError, viewWasDetached } from '../base/errors.js';
import { countUnfinished } from '../base/time-slice.js';
import { Block } from '../memory/block.js';
import { Kind } from '../wire/fragment.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes, writeRecordHeader } from '../wire/record.js';
import type { Traffic } from './api.js';
import { Assembly } from './assembly.js';
import type { Assembler } from './assembly-budget.js';
import { type Backlog, HeapBacklog, type Outcome } from './backlog.js';
import type { StreamContext, StreamEvents } from './context.js';
import { StreamCredit, type InboundCredit } from './inbound-credit.js';
import { lend, setLentBuffer } from './lent-views.js';
import { MessageCopier } from './message-memory.js';
import { payloadOfPairs, type Pull, PULL_SLICE_BYTES } from './pull.js';
import { type Consumer, countHandlers, callHandler, type MessageSource, ReceiverRole } from './receiver-role.js';
import { RecordScanner } from './record-scanner.js';

const abandoned = new FinalizationRegistry<{ credit: InboundCredit; account: StreamCredit }>(({ credit, account }) =>
  credit.consumed(account, account.waitingBytes),
);

/** The receiving half of a stream. It delivers in place when it can, and otherwise sets the bytes aside. */
export class Receiver implements MessageSource, Assembler {
  role: ReceiverRole;
  /** Set when no more will be taken in. */
  outcome: Outcome | undefined = undefined;
  backlog: Backlog = new HeapBacklog();
  readonly account: StreamCredit;
  readonly scanner: RecordScanner;
  private readonly copier: MessageCopier;
  private assembly: Assembly | undefined = undefined;
  /** It has a turn in the connection's budget for assembly, or waits for one. */
  private isInBudget = false;
  /** While it is set, `assembly` is the message being read from the peer's memory. */
  private pull: Pull | undefined = undefined;
  private delivering = false;
  /** The backlog is the rest of a fragment, which only the end of a time slice kept from the consumer. */
  private isInMidFragment = false;

  constructor(
    id: number,
    private readonly context: StreamContext,
    private readonly events: StreamEvents,
  ) {
    this.role = new ReceiverRole(id, this);
    this.account = new StreamCredit(id);
    this.copier = new MessageCopier(context.memory);
    this.scanner = new RecordScanner(context.limits.maxMessageBytes, context.traffic);
  }

  /** What still arrives is dropped unseen. */
  get isDiscarding(): boolean {
    return this.account.isDiscarding;
  }

  /** Delivers what was set aside, for as long as the consumer wants it and the time slice lasts. */
  catchUp(): void {
    if (this.delivering) return;
    try {
      if (this.role.flowing && this.backlog.peek?.()) this.role.inContext(() => this.deliverBacklog());
    } catch (error) {
      this.discard(asShardwireError(error));
      this.events.onFault(asShardwireError(error));
    }
    this.settle();
  }

  takeWaiting(): Buffer | undefined {
    const { backlog } = this;
    const chunk = this.delivering || this.assembly || this.isInBudget ? undefined : backlog.peek?.();
    if (!chunk) return undefined;
    const { block, start, end } = chunk;
    const messageBytes = messageBytesAt(block.words, start);
    const next = start + recordBytes(messageBytes);
    // The last of a chunk may end the backlog, or the stream.
    if (next >= end || messageBytes > this.context.limits.maxMessageBytes) return undefined;
    let message: Buffer;
    try {
      message = this.copier.copy(block, start + RECORD_HEADER_BYTES, messageBytes, end);
    } catch {
      // `catchUp` reports a lack of memory.
      return undefined;
    }
    chunk.start = next;
    backlog.advance?.(chunk);
    this.context.credit.consumed(this.account, next - start);
    this.role.clock.tick();
    return message;
  }

  hold(holds: boolean): boolean {
    // Another thread may read on, and the ring that it reads from is written again.
    this.copier.reset();
    return this.backlog.hold?.(holds) ?? true;
  }

  onAdmitted(): void {
    this.role.catchUpSoon();
  }

  /** Returns how many messages this completed. */
  onData(block: Block, offset: number, length: number): number {
    const { context, role } = this;
    const end = offset + length;
    this.checkNotPulling();
    context.credit.arrived(this.account, length);
    if (this.account.isDiscarding) {
      context.credit.consumed(this.account, length);
      return 0;
    }
    const countBefore = context.traffic.messagesReceived;
    const inPlace = role.flowing && this.backlog.isEmpty;
    if (inPlace) {
      const deliver = (): void => this.deliverInPlace(block, offset, end);
      if (role.consumer?.context) role.consumer.context.runFromLoop(deliver);
      else deliver();
    } else {
      this.scanner.scan(block.words, offset, end);
      this.setAside(block, offset, length);
      // A message that is all here needs no turn.
      if (this.isInBudget) this.catchUp();
    }
    this.settle();
    return context.traffic.messagesReceived - countBefore;
  }

  /** Takes the offer only if the message is wanted now. Otherwise it comes as Data, within the stream's credit. */
  onPull(pull: Pull): void {
    if (this.isDiscarding) return;
    this.checkNotPulling();
    if (this.scanner.arrivedBytes > 0)
      throw protocolError(`it offered a message within another, on stream ${this.account.id}`);
    this.scanner.check(pull.messageBytes);
    const { flowing, consumer } = this.role;
    if (flowing && consumer && this.backlog.isEmpty && this.enterBudget(pull.messageBytes)) {
      this.assembly = new Assembly(pull.messageBytes, !consumer.keepsMessages, this.context.memory);
    }
    this.pull = pull;
    this.continuePull();
  }

  continuePull(): void {
    const { pull, assembly, context } = this;
    if (!pull) return;
    if (assembly && this.role.flowing && this.backlog.isEmpty && context.peerMemory) {
      if (!this.reserve(assembly, PULL_SLICE_BYTES)) return;
      const goesOn = pull.step(context.peerMemory, assembly.bytes);
      assembly.filledBytes = pull.pulledBytes;
      if (goesOn) return context.pulls.continueNextTurn(this);
    }
    // With a backlog, the assembly is an earlier message's.
    if (pull.pulledBytes === 0 && this.backlog.isEmpty) this.dropAssembly();
    this.answerPull(pull, pull.pulledBytes);
  }

  /** Forgets the part of a message that has arrived. */
  onCancel(): void {
    const { backlog, scanner, pull } = this;
    if (pull) {
      this.dropAssembly();
      this.answerPull(pull, 0);
    }
    const { arrivedBytes } = scanner;
    scanner.arrivedBytes = 0;
    this.context.credit.consumed(this.account, backlog.truncate?.(arrivedBytes) ?? 0);
    if (backlog.isEmpty) this.dropAssembly();
    this.copier.reset();
  }

  onEnd(): void {
    if (this.outcome) return;
    this.checkNotPulling();
    if (this.scanner.arrivedBytes > 0) throw protocolError(`it ended stream ${this.account.id} in mid-message`);
    this.outcome = { cause: undefined };
    this.settle();
  }

  /** No more is taken in. The whole messages that have arrived stay readable. */
  cutShort(cause: ShardwireError): void {
    if (this.outcome) return;
    this.outcome = { cause };
    this.account.isDiscarding = true;
    this.pull = undefined;
    this.role.cutShort(cause);
    this.settle();
  }

  /** Drops what waits and all that follows, and gives its credit back. */
  discard(cause: ShardwireError): void {
    const losesMessages = !this.backlog.isEmpty || this.delivering;
    this.account.isDiscarding = true;
    this.role.stop();
    this.backlog.clear(cause);
    this.context.credit.consumed(this.account, this.account.waitingBytes);
    if (losesMessages) this.outcome = undefined;
    this.cutShort(cause);
  }

  /** For when the connection lets go of the stream. If the application does too, nobody else can return its credit. */
  consumeIfAbandoned(): void {
    if (this.backlog.isEmpty) return;
    abandoned.register(this, { credit: this.context.credit, account: this.account });
  }

  /** For a receiver whose role is free. Gives up all records that it has, of which the last may be partial. */
  handOver(): { whole: Uint8Array; partial: ArrayBuffer | undefined } {
    this.continuePull();
    const { assembly, backlog } = this;
    const pieces: Uint8Array[] = [];
    if (assembly) {
      const header = new Block(new ArrayBuffer(RECORD_HEADER_BYTES));
      writeRecordHeader(header.words, 0, assembly.messageBytes);
      pieces.push(header.bytes, assembly.bytes.subarray(0, assembly.filledBytes));
    }
    for (let chunk = backlog.peek?.(); chunk; chunk = backlog.peek?.()) {
      pieces.push(chunk.block.bytes.subarray(chunk.start, chunk.end));
      chunk.start = chunk.end;
      backlog.advance?.(chunk);
    }
    this.dropAssembly();
    this.setInMidFragment(false);
    this.context.credit.consumed(this.account, this.account.waitingBytes);
    const records = Buffer.concat(pieces);
    const wholeBytes = records.length - this.scanner.arrivedBytes;
    const partial = this.outcome ? undefined : new Uint8Array(records.subarray(wholeBytes)).buffer;
    return { whole: records.subarray(0, wholeBytes), partial };
  }

  takeOver(partial: ArrayBuffer): void {
    const block = new Block(partial);
    this.scanner.scan(block.words, 0, partial.byteLength);
    this.setAside(block, 0, partial.byteLength);
  }

  private deliverInPlace(block: Block, offset: number, end: number): void {
    const { scanner } = this;
    // Whole records are checked and counted as they are delivered, which saves a pass over them.
    let at = scanner.arrivedBytes === 0 ? this.deliverWhole(block, offset, end, this.context.traffic) : offset;
    if (at < end && !this.role.isStopped) {
      scanner.scan(block.words, at, end);
      at = this.deliver(block, at, end);
    }
    if (at < end && !this.role.isStopped) this.setAside(block, at, end - at);
    this.copier.reset();
    this.setInMidFragment(at < end && this.role.mustYield);
  }

  private setInMidFragment(isInMidFragment: boolean): void {
    if (isInMidFragment !== this.isInMidFragment) countUnfinished(isInMidFragment ? 1 : -1);
    this.isInMidFragment = isInMidFragment;
  }

  private deliverBacklog(): void {
    const { backlog } = this;
    while (this.role.flowing) {
      const chunk = backlog.peek?.();
      if (!chunk) return;
      chunk.start = this.deliver(chunk.block, chunk.start, chunk.end);
      const isDone = chunk.remainingBytes === 0;
      backlog.advance?.(chunk);
      if (!isDone) return;
      this.copier.reset();
    }
  }

  /** For records that have been scanned. Returns the offset that it got to. */
  private deliver(block: Block, offset: number, end: number): number {
    const { role } = this;
    let at = offset;
    while (at < end && role.flowing && role.consumer) {
      if (this.assembly) {
        if (!this.hasTurn(this.assembly.messageBytes, this.assembly.missingBytes)) break;
        at = this.assemble(this.assembly, role.consumer, block, at, end);
        continue;
      }
      if (role.mustYield) break;
      const next = this.deliverWhole(block, at, end, undefined);
      if (next === at && !this.beginAssembly(role.consumer, block, at)) break;
      // One that waited for its turn may have become whole meanwhile.
      if (next > at) this.leaveBudget();
      at = next > at ? next : at + RECORD_HEADER_BYTES;
    }
    return at;
  }

  /** The loop that runs per message. It stops at a record that goes past `end`, and returns the offset. */
  private deliverWhole(block: Block, offset: number, end: number, traffic: Traffic | undefined): number {
    const { role, backlog } = this;
    const { consumer, clock } = role;
    if (!consumer || role.mustYield) return offset;
    const { words } = block;
    const { keepsMessages, take } = consumer;
    const maxBytes = Math.min(this.context.limits.maxMessageBytes, end - offset);
    let at = offset;
    let messages = 0;
    let totalBytes = 0;
    this.beginHandling(keepsMessages ? undefined : block.buffer);
    try {
      while (at < end && role.flowing && role.consumer === consumer && words.length > 0) {
        const messageBytes = messageBytesAt(words, at);
        if (messageBytes > maxBytes) break;
        const start = at + RECORD_HEADER_BYTES;
        const next = at + recordBytes(messageBytes);
        if (next > end) break;
        at = next;
        messages++;
        totalBytes += messageBytes;
        const message = keepsMessages
          ? this.copier.copy(block, start, messageBytes, end)
          : lend(block, start, messageBytes);
        backlog.markDelivered?.(next);
        callHandler(take, message);
        if (clock.tick()) break;
      }
    } finally {
      this.endHandling(!keepsMessages);
    }
    if (at < end && words.length === 0) throw viewWasDetached();
    if (traffic) {
      traffic.messagesReceived += messages;
      traffic.bytesReceived += totalBytes;
    }
    this.context.credit.consumed(this.account, at - offset);
    return at;
  }

  /** False if the message has to wait for its turn. */
  private beginAssembly({ keepsMessages }: Consumer, { words }: Block, at: number): boolean {
    // Checked again: over shm the peer can change a length after the scan.
    const messageBytes = this.scanner.check(messageBytesAt(words, at));
    if (!this.hasTurn(messageBytes, recordBytes(messageBytes))) return false;
    this.context.credit.consumed(this.account, RECORD_HEADER_BYTES);
    this.assembly = new Assembly(messageBytes, !keepsMessages, this.context.memory);
    return true;
  }

  private assemble(assembly: Assembly, { take }: Consumer, { bytes }: Block, at: number, end: number): number {
    if (!this.reserve(assembly, this.account.waitingBytes)) return end;
    const takenBytes = Math.min(assembly.missingBytes, end - at);
    assembly.append(bytes, at, takenBytes);
    this.context.credit.consumed(this.account, takenBytes);
    if (assembly.missingBytes === 0) {
      const { bytes: message, isBorrowed } = assembly;
      this.dropAssembly();
      this.beginHandling(isBorrowed ? message.buffer : undefined);
      callHandler(take, message);
      this.endHandling(isBorrowed);
      if (isBorrowed) this.context.memory.recycle(message);
      this.role.clock.tick();
    }
    return at + takenBytes;
  }

  /** False if that has failed the stream. */
  private reserve(assembly: Assembly, byteCount: number): boolean {
    try {
      assembly.reserve(byteCount);
      return true;
    } catch (cause) {
      this.failToHold(assembly.messageBytes, cause);
      return false;
    }
  }

  private failToHold(messageBytes: number, cause: unknown): void {
    const what = `a message of ${messageBytes} bytes on stream ${this.account.id}`;
    const error = new ShardwireError('ERR_NO_RESOURCES', `Cannot hold ${what}: ${messageOf(cause)}.`, { cause });
    this.events.fail(error);
    this.discard(error);
  }

  /** A message whose rest is all here needs none. */
  private hasTurn(messageBytes: number, missingBytes: number): boolean {
    return missingBytes <= this.account.waitingBytes || this.enterBudget(messageBytes);
  }

  private enterBudget(messageBytes: number): boolean {
    this.isInBudget = true;
    return this.context.assemblyBudget.enter(this, messageBytes);
  }

  private leaveBudget(): void {
    if (!this.isInBudget) return;
    this.isInBudget = false;
    this.context.assemblyBudget.leave(this);
  }

  private dropAssembly(): void {
    this.assembly = undefined;
    this.leaveBudget();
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

  private setAside(block: Block, offset: number, byteCount: number): void {
    try {
      this.backlog.append?.(block, offset, byteCount);
    } catch (cause) {
      this.failToHold(this.scanner.messageBytes, cause);
    }
  }

  private beginHandling(lentBuffer: ArrayBufferLike | undefined): void {
    this.delivering = true;
    countHandlers(1);
    if (lentBuffer) setLentBuffer(lentBuffer);
  }

  private endHandling(wasLending: boolean): void {
    this.delivering = false;
    countHandlers(-1);
    if (wasLending) setLentBuffer(undefined);
  }

  /** Sees to what a delivery has left: the turn in the budget, the next time slice, and the end. */
  private settle(): void {
    const { outcome, role } = this;
    if (this.delivering) return;
    // No stream waits for another's reader.
    if (!role.flowing) this.leaveBudget();
    if (role.flowing && role.mustYield && !this.backlog.isEmpty) this.context.deferred.defer(this);
    else this.setInMidFragment(false);
    if (outcome?.cause && this.scanner.arrivedBytes > 0) this.onCancel();
    this.backlog.onSettled?.(outcome);
    if (!outcome || !this.backlog.isEmpty) return;
    this.dropAssembly();
    role.finish(outcome.cause);
  }
}
