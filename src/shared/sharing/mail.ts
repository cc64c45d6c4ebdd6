/*
 * The queues in a shared connection's mailroom, whose keeper is the hub.
 *
 *   stream * 4      a stream's records, from any thread to the hub
 *   stream * 4 + 1  a stream's whole messages, from the hub to whoever holds the queue
 *   2               commands to the hub; closed when the connection begins to close
 *   6               notes to the hub on how streams end, which still count while it closes
 *   3               always empty; closed when the connection is over
 *   member * 4 + 3  the hub's answers to one member
 */
import { ShardwireError } from '../base/errors.js';
import type { ChannelStream } from '../channel/stream.js';
import { abortedByPeer, closedByPeer, destroyedHere, resetByPeer } from '../channel/stream-errors.js';
import { Block } from '../memory/block.js';
import { type Change, CURSOR_BYTES, KEY_CLASSES, type Mailroom } from '../native/mailroom.js';
import { AbortReason } from '../wire/abort.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes } from '../wire/record.js';

export const enum KeyClass {
  Outbound,
  Inbound,
  Commands,
  Answers,
}
export const COMMANDS_KEY = 2;
export const OUTCOME_KEY = 3;
export const ENDINGS_KEY = 6;

/** A stream's queue takes no more than one message beyond this, unless a sender ignores back-pressure. */
export const QUEUE_BYTES = 2 * 1024 * 1024;

export function keyOf(owner: number, keyClass: KeyClass): number {
  return owner * KEY_CLASSES + keyClass;
}

export function ownerOf(key: number): number {
  return Math.floor(key / KEY_CLASSES);
}

/** Why a queue was closed. */
export const enum Ending {
  None,
  ConnectionFailed,
  Ended,
  ClosedHere,
  ClosedByPeer,
  /** As ClosedByPeer, but a numbered stream that the peer never used has ended cleanly. */
  FinishedByPeer,
  /** Outbound: the thread that had it unfinished has left. Inbound: the peer's has. */
  ThreadLeft,
  ResetByPeer,
  FailedAtPeer,
  Destroyed,
  QueueFull,
  NoResources,
}

/** For an outbound queue: what it held has been dropped. */
export function isFailure(ending: Ending): boolean {
  return ending === Ending.ConnectionFailed || ending >= Ending.ResetByPeer;
}

/** Why a half of a stream has stopped, for its queue. */
export function endingOf({ code }: ShardwireError, stream?: ChannelStream): Ending {
  if (code === 'ERR_QUEUE_FULL') return Ending.QueueFull;
  if (code === 'ERR_NO_RESOURCES') return Ending.NoResources;
  if (code === 'ERR_CLOSED') return Ending.ClosedByPeer;
  if (stream?.peerReason === AbortReason.Failure) return Ending.FailedAtPeer;
  return stream?.wasReset ? Ending.ResetByPeer : Ending.Destroyed;
}

export function inboundEndingOf(stream: ChannelStream, cause: ShardwireError | undefined): Ending {
  if (!cause) return Ending.Ended;
  return stream.peerReason === AbortReason.ThreadExit ? Ending.ThreadLeft : endingOf(cause, stream);
}

/** For any but ConnectionFailed, whose cause is in the shared state. */
export function errorOf(ending: Ending, id: number): ShardwireError {
  switch (ending) {
    case Ending.ClosedHere:
      return new ShardwireError('ERR_CLOSED', 'The connection has been closed by this side.');
    case Ending.ClosedByPeer:
      return closedByPeer();
    case Ending.ThreadLeft:
      return new ShardwireError('ERR_RESET', `A thread left before it had ended its Duplex on stream ${id}.`);
    case Ending.ResetByPeer:
      return resetByPeer(id);
    case Ending.FailedAtPeer:
      return abortedByPeer(id, AbortReason.Failure);
    case Ending.Destroyed:
      return destroyedHere(id);
    case Ending.QueueFull:
      return new ShardwireError('ERR_QUEUE_FULL', `A thread queued more than maxQueuedBytes on stream ${id}.`);
    case Ending.NoResources:
      return new ShardwireError('ERR_NO_RESOURCES', `There was no memory for a message of stream ${id}.`);
    default:
      return new ShardwireError('ERR_CLOSED', `Stream ${id} has been ended by this side.`);
  }
}

export interface QueueState {
  readonly bytes: number;
  readonly ending: Ending;
  readonly isHeld: boolean;
}

const looked = new Float64Array(3);

/** Also has the next of `changes` reported. */
export function look(room: Mailroom, key: number, changes: Change): QueueState {
  room.look(key, changes, looked);
  return { bytes: looked[0], ending: looked[1], isHeld: looked[2] !== 0 };
}

/** Removes the oldest batch, for a queue that only one member reads. */
export function takeBatch(room: Mailroom, key: number): Block | undefined {
  const buffer = room.front(key);
  if (!buffer) return undefined;
  room.pop(key);
  return new Block(buffer);
}

export function* takeEntries(room: Mailroom, key: number): Generator<Uint8Array> {
  for (let batch = takeBatch(room, key); batch; batch = takeBatch(room, key)) {
    for (let at = CURSOR_BYTES; at < batch.bytes.length; at += recordBytes(messageBytesAt(batch.words, at))) {
      yield new Uint8Array(batch.buffer, at + RECORD_HEADER_BYTES, messageBytesAt(batch.words, at));
    }
  }
}

export function describeRoom(room: Mailroom): {
  id: number;
  member: number;
  messagesSent: number;
  bytesSent: number;
  unsentBytes: number;
  unreadBytes: number;
} {
  const [id, member, messagesSent, bytesSent, unsentBytes, unreadBytes] = room.describe();
  return { id, member, messagesSent, bytesSent, unsentBytes, unreadBytes };
}
