/*
 * What a thread and the hub tell each other, apart from messages. A note is four doubles and then a body:
 * what it is, the member that sends a command, the ticket by which an answer is matched, and a number.
 */
import { ShardwireError } from '../base/errors.js';
import { Block } from '../memory/block.js';
import type { OperationSpec } from '../channel/regions/region-client.js';
import {
  KEY_BYTES,
  operandsAt,
  readRequest,
  type Reply,
  REQUEST_BYTES,
  Status,
  writeRequest,
} from '../wire/one-sided.js';

export const enum Say {
  /** Commands. A thread is about to take a stream's id, and may die before it says which. */
  Opening,
  /** The number is a stream's id. */
  Open,
  Forget,
  Flush,
  /** The peer's streams are wanted from now on. */
  Accept,
  /** The body is a Request, and a Put's bytes. The number is 1 if a Cancel may follow. */
  Call,
  /** Gives up the call or flush with the same ticket. */
  Cancel,
  /** Endings. The number is a stream's id. The thread has a Duplex on it. */
  Duplex,
  /** The thread has first used it after a close began, which its queues do not tell the hub. */
  Use,
  /** The peer's close has turned a message away. */
  Refused,
  /** The application has ended it, though a close was first at its queue. */
  End,
  /** A call has rejected with its failure, or the application has destroyed it after that. */
  Rejected,
  /** The shared state has the kind of this side's close. */
  Close,
  /** The hub's. The number is a stream's id. With a ticket of 1, no more follow until the next Accept. */
  Announce,
  /** The body is some of a Get's bytes, and the number is their offset. */
  Piece,
  /** For a call, the number is 1 if the region is writable, and the body is the value. */
  Done,
  /** The body is an error's code and message. */
  Failed,
}

export interface Note {
  readonly say: Say;
  readonly member: number;
  readonly ticket: number;
  readonly number: number;
  readonly body: Uint8Array;
}

const HEAD_BYTES = 32;
const head = new Float64Array(HEAD_BYTES / 8);
const headBytes = new Uint8Array(head.buffer);
const scratch = new Block(new ArrayBuffer(REQUEST_BYTES));

/** This and the encoders of bodies reuse their memory: append the parts at once. */
export function encodeNote(
  say: Say,
  member: number,
  ticket: number,
  number: number,
  body: Uint8Array[] = [],
): Uint8Array[] {
  head.set([say, member, ticket, number]);
  return [headBytes, ...body];
}

export function decodeNote(entry: Uint8Array): Note {
  const [say, member, ticket, number] = new Float64Array(entry.buffer, entry.byteOffset, HEAD_BYTES / 8);
  return { say, member, ticket, number, body: entry.subarray(HEAD_BYTES) };
}

export function encodeCall(spec: OperationSpec, bytes: Uint8Array | undefined): Uint8Array[] {
  writeRequest(scratch, 0, spec.key, spec);
  if (spec.operands) operandsAt(scratch, 0).set(spec.operands);
  return bytes ? [scratch.bytes, bytes] : [scratch.bytes];
}

export function decodeCall(body: Uint8Array): OperationSpec & { readonly bytes: Uint8Array } {
  const views = { bytes: body, words: new Int32Array(body.buffer, body.byteOffset, REQUEST_BYTES / 4) };
  const key = body.subarray(0, KEY_BYTES);
  return { ...readRequest(views, 0), key, operands: operandsAt(views, 0), bytes: body.subarray(REQUEST_BYTES) };
}

export function encodeReply({ value }: Reply): Uint8Array[] {
  return [new Uint8Array(BigUint64Array.of(value).buffer)];
}

export function decodeReply({ number, body }: Note): Reply {
  const [value] = new BigUint64Array(body.buffer, body.byteOffset, 1);
  return { status: Status.Done, writable: number === 1, value };
}

export function encodeError({ code, message }: ShardwireError): Buffer {
  return Buffer.from(`${code} ${message}`);
}

export function decodeError(bytes: Uint8Array): ShardwireError {
  const text = Buffer.from(bytes).toString();
  const gap = text.indexOf(' ');
  return new ShardwireError(text.slice(0, gap), text.slice(gap + 1));
}
