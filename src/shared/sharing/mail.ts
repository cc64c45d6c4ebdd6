/*
 * The queues in a shared connection's mailroom, whose keeper is the hub.
 *
 *   stream * 4      a stream's records, from any thread to the hub
 *   stream * 4 + 1  a stream's whole messages, from the hub to whoever holds the queue
 *   2               commands to the hub; closed when the connection begins to close
 *   3               always empty; closed when the connection is over
 *   member * 4 + 3  the hub's answers to one member
 */
import { ShardwireError } from '../base/errors.js';
import { Block } from '../memory/block.js';
import { type Change, CURSOR_BYTES, KEY_CLASSES, type Mailroom } from '../native/mailroom.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes } from '../wire/record.js';

export const enum KeyClass {
  Outbound,
  Inbound,
  Commands,
  Answers,
}
export const COMMANDS_KEY = 2;
export const OUTCOME_KEY = 3;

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
  ResetByPeer,
  Destroyed,
  QueueFull,
  NoResources,
}

export function isFailure(ending: Ending): boolean {
  return ending === Ending.ConnectionFailed || ending >= Ending.ResetByPeer;
}

/** For a stream that this side gives up. */
export function endingOf({ code }: ShardwireError): Ending {
  if (code === 'ERR_QUEUE_FULL') return Ending.QueueFull;
  return code === 'ERR_NO_RESOURCES' ? Ending.NoResources : Ending.Destroyed;
}

/** For any but ConnectionFailed, whose cause is in the shared state. */
export function errorOf(ending: Ending, id: number): ShardwireError {
  switch (ending) {
    case Ending.ClosedHere:
      return new ShardwireError('ERR_CLOSED', 'The connection has been closed by this side.');
    case Ending.ClosedByPeer:
      return new ShardwireError('ERR_CLOSED', 'The peer has closed the connection.');
    case Ending.ResetByPeer:
      return new ShardwireError('ERR_RESET', `Stream ${id} was reset by the peer.`);
    case Ending.Destroyed:
      return new ShardwireError('ERR_RESET', `Stream ${id} was destroyed by this side.`);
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
