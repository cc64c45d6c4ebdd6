import type { Deadline } from '../base/deadline.js';
import { asShardwireError, ShardwireError } from '../base/errors.js';
import { queueMicrotask } from '../base/timers.js';
import { type ChannelObserver, StreamChannel } from '../channel/channel.js';
import type { ChannelHandover } from '../channel/handover.js';
import { WHOLE_CONNECTION } from '../channel/delivery-failures.js';
import type { ChannelStream } from '../channel/stream.js';
import { LAST_FIXED_STREAM } from '../channel/stream-ids.js';
import type { Transport } from '../link/transport.js';
import { Layout } from '../memory/layout.js';
import { addon } from '../native/addon.js';
import { Change, KEY_CLASSES, type Mailroom } from '../native/mailroom.js';
import { Operation, type Reply, Status } from '../wire/one-sided.js';
import {
  COMMANDS_KEY,
  describeRoom,
  Ending,
  ENDINGS_KEY,
  KeyClass,
  keyOf,
  look,
  ownerOf,
  takeEntries,
} from './mail.js';
import { decodeCall, decodeNote, encodeError, encodeNote, encodeReply, type Note, Say } from './notes.js';
import { Relay, type RelayHost } from './relay.js';
import { closeOutbound, closeRoom } from './shared-channel.js';
import { Count, type Invitation, SharedState, Witness } from './shared-state.js';

export interface HubOrder {
  readonly invitation: Invitation;
  readonly handover: ChannelHandover;
  /** The engine thread's number in the mailroom. */
  readonly engineMember: number;
}

/** While this much waits for the engine thread, the peer's new streams count against its limit instead. */
const MOST_UNREAD_ANSWER_BYTES = 64 * 1024;

/** A hub works in its shard's thread, and steps for thousands of streams would hold up the heartbeats. */
const STEPS_PER_ROUND = 32;

const NO_VALUE: Reply = { status: Status.Done, writable: false, value: 0n };

/**
 * A shared connection's channel, in its shard's worker. It alone speaks to the peer, on behalf of every thread, so the
 * peer sees nothing of threads, and one that blocks or dies leaves the protocol whole.
 */
export class Hub implements ChannelObserver, RelayHost {
  /** Resolves when the link has been dropped and every thread told. */
  readonly finished: Promise<void>;
  readonly channel: StreamChannel;
  private readonly room: Mailroom;
  private readonly state: SharedState;
  private readonly engineMember: number;
  private readonly relays = new Map<number, Relay>();
  /** The members that are known and have not left, each with the streams that it has opened or has a Duplex on. */
  private readonly members = new Map<number, Set<number>>();
  /** Opened streams whose thread is done with them, and that are not yet retired. */
  private readonly forgotten = new Set<number>();
  /** The members between an Opening and its Open, and the streams that a later id has opened meanwhile. */
  private readonly opening = new Set<number>();
  private readonly unclaimed = new Set<number>();
  /** The flushes, and the calls that have a deadline, by member and ticket. */
  private readonly cancellable = new Map<string, AbortController>();
  private isClosing = false;
  private isOver = false;
  private steps = 0;

  constructor(
    private readonly transport: Transport & { readonly bytesSent: number },
    { invitation, handover, engineMember }: HubOrder,
    private readonly runShardRound: () => void,
  ) {
    this.engineMember = engineMember;
    this.members.set(engineMember, new Set());
    this.state = new SharedState(new Layout(invitation.stateBuffer));
    this.room = new addon.Mailroom(invitation.room, true, () => this.guarded(() => this.readNews()));
    this.channel = new StreamChannel(transport, invitation.limits, invitation.isConnectingSide, this);
    this.channel.takeOver(handover, (ticket, reply) => this.answer(engineMember, ticket, reply));
    this.finished = this.channel.closed.then((cause) => this.finish(cause));
  }

  /** The engine thread has given up the connection, and recorded why. */
  abort(): void {
    this.channel.fail(this.state.outcome ?? new ShardwireError('ERR_CLOSED', 'The connection has closed.'));
  }

  get isTaking(): boolean {
    return !this.isClosing;
  }

  onCreated(stream: ChannelStream): void {
    this.relays.set(stream.id, new Relay(this.room, stream, this));
    // After the channel has finished making it.
    queueMicrotask(() => this.guarded(() => this.relays.get(stream.id)?.refresh()));
  }

  onSenderFailed({ id, sender }: ChannelStream): void {
    if (sender.failure) this.relays.get(id)?.onSenderFailed(sender.failure);
  }

  onRetired({ id }: ChannelStream, isOwn: boolean): void {
    if (isOwn) this.state.countOpenStream(-1);
    // Not from within the stream's own code, which has yet to finish it.
    queueMicrotask(() =>
      this.guarded(() => {
        this.relays.get(id)?.complete();
        if (this.forgotten.has(id)) this.forget(id);
      }),
    );
  }

  beforePeerClose(): void {
    this.stopTaking(Ending.ClosedByPeer);
  }

  onTraffic(): void {
    const { counts } = this.state;
    const { traffic, pulls, outbound } = this.channel;
    counts[Count.MessagesReceived] = traffic.messagesReceived;
    counts[Count.BytesReceived] = traffic.bytesReceived;
    counts[Count.BytesPulled] = pulls.bytesPulled;
    counts[Count.LinkBytesSent] = this.transport.bytesSent;
    counts[Count.CreditStalls] = outbound.creditStalls;
  }

  afterNews(action: () => void): void {
    queueMicrotask(() => {
      this.guarded(() => this.readNews());
      this.guarded(action);
    });
  }

  /** A fault here fails this connection, and not the worker's others. */
  guarded(action: () => void): void {
    if (this.isOver) return;
    try {
      action();
    } catch (error) {
      this.channel.fail(asShardwireError(error));
    }
  }

  step(): void {
    if (++this.steps % STEPS_PER_ROUND === 0) this.runShardRound();
  }

  private readNews(): void {
    this.follow();
    const { ending } = look(this.room, COMMANDS_KEY, Change.None);
    if (ending === Ending.ConnectionFailed) return this.abort();
    if (this.isClosing || !ending) return;
    this.stopTaking(Ending.ClosedHere);
    this.channel.onAllSent();
  }

  /** Each source is read ahead of those that tell what came before it, and is acted on after them. */
  private follow(): void {
    const { ownClose } = this.state;
    const news = this.room.takeNews();
    const endings = [...takeEntries(this.room, ENDINGS_KEY)];
    for (const entry of takeEntries(this.room, COMMANDS_KEY)) this.obey(decodeNote(entry));
    for (const entry of endings) this.noteEnding(decodeNote(entry));
    for (const key of news) {
      if (key < 0) this.onLeft(-key);
      else if (key % KEY_CLASSES <= KeyClass.Inbound) this.relayOf(ownerOf(key))?.refresh();
    }
    if (this.opening.size === 0 || this.isClosing) {
      for (const id of this.unclaimed) this.giveUp(id);
      this.unclaimed.clear();
    }
    if (ownClose !== undefined) this.channel.beginClose(ownClose);
  }

  /** The channel waits for its streams to end, so it must know of every one that threads have sent on. */
  private stopTaking(ending: Ending): void {
    if (this.isClosing) return;
    this.isClosing = true;
    closeOutbound(this.room, ending);
    this.follow();
    this.acceptStreams();
  }

  private relayOf(id: number): Relay | undefined {
    if (id <= LAST_FIXED_STREAM) this.channel.fixedStream(id);
    else for (const opened of this.channel.streams.openUpTo(id)) this.unclaimed.add(opened);
    return this.relays.get(id);
  }

  private streamsOf(member: number): Set<number> {
    const streams = this.members.get(member) ?? new Set();
    this.members.set(member, streams);
    return streams;
  }

  private noteEnding({ say, member, number: id }: Note): void {
    if (say === Say.Close) return;
    const relay = id <= LAST_FIXED_STREAM ? this.relayOf(id) : this.relays.get(id);
    if (say === Say.Rejected) {
      // The thread may have known of the failure first.
      relay?.refresh();
      this.channel.deliveryFailures.byStream.delete(id);
    } else if (relay && say === Say.Duplex) {
      relay.stream.requireEnd();
      this.streamsOf(member).add(id);
    } else if (relay && say === Say.Refused) {
      relay.stream.sender.hasRefused = true;
    } else if (relay && say === Say.End) {
      relay.isEnded = true;
      relay.refresh();
    }
  }

  private obey({ say, member, ticket, number, body }: Note): void {
    const streams = this.streamsOf(member);
    if (say === Say.Opening) {
      this.opening.add(member);
    } else if (say === Say.Open) {
      streams.add(number);
      const relay = this.relayOf(number);
      if (member !== this.engineMember) relay?.stream.requireEnd();
      this.opening.delete(member);
      this.unclaimed.delete(number);
    } else if (say === Say.Forget) {
      streams.delete(number);
      this.forget(number);
    } else if (say === Say.Flush) {
      const relay = number < 0 ? undefined : this.relayOf(number);
      const flush = (deadline: Deadline): Promise<Reply> =>
        (relay?.flush(deadline) ?? this.channel.flushTracker.held(deadline)).then(() => NO_VALUE);
      this.answer(member, ticket, this.untilCancelled(`${member} ${ticket}`, flush));
    } else if (say === Say.Accept) {
      this.acceptStreams();
    } else if (say === Say.Cancel) {
      this.cancellable.get(`${member} ${ticket}`)?.abort();
    } else {
      this.call(member, ticket, body, number === 1);
    }
  }

  private call(member: number, ticket: number, body: Uint8Array, hasDeadline: boolean): void {
    const { operations, oneSided } = this.channel;
    const spec = decodeCall(body);
    const bytes = spec.operation === Operation.Put ? spec.bytes : undefined;
    const onPiece = (offset: number, piece: Uint8Array): void => this.tell(member, Say.Piece, ticket, offset, [piece]);
    const start = (deadline?: Deadline): Promise<Reply> =>
      spec.operation === Operation.Map
        ? operations.requestMap(spec, deadline).then(() => NO_VALUE)
        : operations.perform({ ...spec, bytes, onPiece }, deadline);
    this.answer(
      member,
      ticket,
      oneSided.track(hasDeadline ? this.untilCancelled(`${member} ${ticket}`, start) : start()),
    );
  }

  private untilCancelled(name: string, start: (deadline: Deadline) => Promise<Reply>): Promise<Reply> {
    const controller = new AbortController();
    this.cancellable.set(name, controller);
    return start({ signal: controller.signal }).finally(() => this.cancellable.delete(name));
  }

  private answer(member: number, ticket: number, outcome: Promise<Reply>): void {
    outcome.then(
      (reply) => this.tell(member, Say.Done, ticket, Number(reply.writable), encodeReply(reply)),
      (error: unknown) => this.tell(member, Say.Failed, ticket, 0, [encodeError(asShardwireError(error))]),
    );
  }

  private tell(member: number, say: Say, ticket: number, number: number, body?: Uint8Array[]): void {
    if (!this.members.has(member)) return;
    this.guarded(() =>
      this.room.append(keyOf(member, KeyClass.Answers), encodeNote(say, 0, ticket, number, body), true),
    );
  }

  private acceptStreams(): void {
    const { acceptQueue } = this.channel.streams;
    this.channel.onStream(({ id }) => {
      const unreadBytes = look(this.room, keyOf(this.engineMember, KeyClass.Answers), Change.None).bytes;
      const pauses = unreadBytes > MOST_UNREAD_ANSWER_BYTES && !this.isClosing;
      if (pauses) acceptQueue.handler = undefined;
      this.tell(this.engineMember, Say.Announce, Number(pauses), id);
    });
    acceptQueue.catchUp();
  }

  private onLeft(member: number): void {
    for (const id of this.members.get(member) ?? []) this.desert(id);
    this.members.delete(member);
    this.opening.delete(member);
    this.room.erase(keyOf(member, KeyClass.Answers), true);
  }

  /** For a stream whose Open will not come: its thread has died, or was too late for the close. */
  private giveUp(id: number): void {
    const sender = this.relays.get(id)?.stream.sender;
    // The queue, since it refuses an Opening before this hub has seen the close.
    if (!look(this.room, COMMANDS_KEY, Change.None).ending) this.desert(id);
    else if (sender) sender.hasRefused = true;
  }

  private desert(id: number): void {
    this.relays.get(id)?.desert();
    if (id > LAST_FIXED_STREAM) this.forget(id);
  }

  private forget(id: number): void {
    const relay = this.relays.get(id);
    this.forgotten.add(id);
    if (relay && !relay.stream.isRetired) return;
    relay?.erase();
    this.relays.delete(id);
    this.forgotten.delete(id);
  }

  private finish(cause: ShardwireError | undefined): void {
    this.state.recordOutcome(Witness.Hub, cause);
    this.isClosing = true;
    this.recordLoss(cause);
    this.guarded(() => {
      this.acceptStreams();
      for (const relay of this.relays.values()) relay.complete();
    });
    this.onTraffic();
    this.isOver = true;
    closeRoom(this.room, this.state, this.channel.peerHasFinished);
    this.room.leave();
  }

  private recordLoss(cause: ShardwireError | undefined): void {
    const { room, channel } = this;
    if (cause) {
      closeOutbound(room, Ending.ConnectionFailed);
      if (describeRoom(room).unsentBytes > 0) channel.deliveryFailures.add(WHOLE_CONNECTION, cause);
    }
    for (const { say, number } of Array.from(takeEntries(room, ENDINGS_KEY), decodeNote)) {
      if (say === Say.Rejected) channel.deliveryFailures.byStream.delete(number);
    }
    this.state.recordLoss(channel.deliveryFailures.unreported);
  }
}
