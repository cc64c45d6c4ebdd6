import { threadId } from 'node:worker_threads';
import { ShardwireError } from '../../shared/base/errors.js';
import { queueMicrotask } from '../../shared/base/timers.js';
import type { StreamChannel } from '../../shared/channel/channel.js';
import { isInsideHandler } from '../../shared/channel/receiver-role.js';
import { CloseMode } from '../../shared/native/mailroom.js';
import { describeRoom, Ending, ENDINGS_KEY, KeyClass, takeEntries } from '../../shared/sharing/mail.js';
import { moveIn } from '../../shared/sharing/move-in.js';
import { decodeNote, Say } from '../../shared/sharing/notes.js';
import { closeOutbound, closeRoom, SharedChannel } from '../../shared/sharing/shared-channel.js';
import { Count, type Invitation, SharedState, Witness } from '../../shared/sharing/shared-state.js';
import type { CloseKind } from '../../shared/wire/abort.js';
import type { ChannelHandle, ConnectionStats } from '../api.js';
import type { EngineLink } from '../shards/engine-link.js';

/** The fields behind the opaque ChannelHandle. */
export interface ChannelHandleFields extends Invitation {
  readonly kind: 'channel';
  readonly processId: number;
  readonly threadId: number;
}

const pendingMoves = new Set<Sharing>();

/** Runs the moves that `share` deferred, unless a message handler is still running. */
export function finishSharing(): void {
  if (isInsideHandler()) return;
  for (const sharing of pendingMoves) {
    pendingMoves.delete(sharing);
    sharing.move();
  }
}

/** The engine thread's side of a connection that has been shared. */
export class Sharing {
  readonly channel: SharedChannel;
  /** Until then the direct channel still has the streams. */
  hasMoved = false;
  /** The hub has the link. Otherwise the connection was already ending, and the direct channel completes that. */
  hasHub = false;
  private readonly invitation: Invitation;

  constructor(
    private readonly direct: StreamChannel,
    private readonly link: EngineLink,
    info: Pick<Invitation, 'isConnectingSide' | 'deviceKind'>,
    /** `onConnection` is running. A move could deliver the peer's close ahead of what that still sends. */
    isNew: boolean,
  ) {
    const founding = { ...info, room: 0, stateBuffer: SharedState.createBuffer(), limits: direct.limits };
    this.channel = new SharedChannel(founding, direct.oneSided);
    this.invitation = { ...founding, room: describeRoom(this.channel.room).id };
    // A handler's message, and those behind it, lie in memory that the move would give away.
    if (isNew || isInsideHandler()) {
      pendingMoves.add(this);
      queueMicrotask(finishSharing);
    } else {
      this.move();
    }
  }

  get handle(): ChannelHandle {
    const fields: ChannelHandleFields = { ...this.invitation, kind: 'channel', processId: process.pid, threadId };
    return fields as unknown as ChannelHandle;
  }

  beginClose(kind: CloseKind): void {
    this.channel.beginClose();
    if (this.hasHub) return;
    // There is no hub to do this: a stream that has refused a send since the move must not be finished.
    for (const { say, number: id } of Array.from(takeEntries(this.channel.room, ENDINGS_KEY), decodeNote)) {
      const stream = say === Say.Refused || say === Say.Duplex ? this.direct.streams.get(id) : undefined;
      if (stream) stream.sender.hasRefused = true;
    }
    this.direct.beginClose(kind);
  }

  fail(cause: ShardwireError): void {
    if (this.hasHub) this.refuseSends(cause);
    this.direct.fail(cause);
  }

  /** Call it when the direct channel has closed. Returns the cause that every thread is given. */
  finish(cause: ShardwireError | undefined): ShardwireError | undefined {
    const { room, state } = this.channel;
    state.recordOutcome(Witness.Engine, cause);
    const hasSent = this.direct.traffic.messagesSent + describeRoom(room).messagesSent > 0;
    state.recordLoss(this.hasHub && hasSent ? state.outcome : this.direct.deliveryFailures.unreported);
    closeRoom(room, state, this.direct.peerHasFinished);
    this.channel.readNews();
    return state.outcome;
  }

  describeUndelivered(): string {
    if (!this.hasHub) return this.direct.describeUndelivered();
    return `up to ${describeRoom(this.channel.room).unsentBytes} bytes were still queued`;
  }

  /** Adds what has happened since the move. */
  addTo(stats: ConnectionStats): void {
    const { counts } = this.channel.state;
    const { messagesSent, bytesSent } = describeRoom(this.channel.room);
    stats.messagesSent += messagesSent;
    stats.bytesSent += bytesSent;
    stats.messagesReceived += counts[Count.MessagesReceived];
    stats.bytesReceived += counts[Count.BytesReceived];
    stats.creditStalls += counts[Count.CreditStalls];
    stats.bytesPulled += counts[Count.BytesPulled];
    stats.links[0].bytesSent += counts[Count.LinkBytesSent];
  }

  move(): void {
    const { direct, link, channel, invitation } = this;
    const handover = moveIn(direct, channel, () => {
      if (direct.isEnding) return;
      if (!link.suspend()) direct.fail(new ShardwireError('ERR_INTERNAL', "The shard's worker does not answer."));
    });
    this.hasMoved = true;
    if (!handover) return link.resume();
    this.hasHub = true;
    link.shardControl.startHub(link.position, {
      invitation,
      handover,
      engineMember: describeRoom(channel.room).member,
    });
    void channel.closed.then((cause) => direct.finishWith(cause));
  }

  private refuseSends(cause: ShardwireError): void {
    const { room, state } = this.channel;
    state.recordOutcome(Witness.Engine, cause);
    if (!state.outcome) return;
    room.closeClass(KeyClass.Outbound, Ending.ConnectionFailed, CloseMode.Drop);
    closeOutbound(room, Ending.ConnectionFailed);
  }
}
