import { inspect } from 'node:util';
import { isNativeError } from 'node:util/types';
import { nearestWord } from './spelling.js';
import { nextTick } from './timers.js';

/** The `code` of a ShardwireError. Later releases add members. */
export type ErrorCode =
  | 'ERR_INVALID_ARGUMENT'
  | 'ERR_UNSUPPORTED'
  | 'ERR_ADDRESS_IN_USE'
  | 'ERR_UNREACHABLE'
  | 'ERR_NO_PATH'
  | 'ERR_TIMEOUT'
  | 'ERR_REJECTED'
  | 'ERR_REMOTE'
  | 'ERR_AUTH'
  | 'ERR_PROTOCOL'
  | 'ERR_PEER_LOST'
  | 'ERR_CLOSED'
  | 'ERR_RESET'
  | 'ERR_TOO_LARGE'
  | 'ERR_QUEUE_FULL'
  | 'ERR_NO_RESOURCES'
  | 'ERR_ACCESS'
  | 'ERR_BUSY'
  | 'ERR_INTERNAL'
  | (string & {});

/** The class of every error that shardwire raises, other than an AbortError. */
export class ShardwireError extends Error {
  /** What kind of failure it is. Test this, not the message. */
  readonly code: ErrorCode;
  /** With ERR_REJECTED: the peer's reason. */
  readonly privateData?: Buffer;
  /** From a group: the rank that was lost, has left, or is otherwise at fault. */
  readonly rank?: number;
  /** With ERR_REMOTE: the `code` of what the peer's handler threw, if that had `expose: true`. */
  readonly remoteCode?: string;

  constructor(
    code: ErrorCode,
    message: string,
    details: { cause?: unknown; privateData?: Buffer; rank?: number; remoteCode?: string } = {},
  ) {
    super(message, details);
    this.code = code;
    if (details.privateData) this.privateData = details.privateData;
    if (details.rank !== undefined) this.rank = details.rank;
    if (details.remoteCode !== undefined) this.remoteCode = details.remoteCode;
  }
}
ShardwireError.prototype.name = 'ShardwireError';

export function invalidArgument(name: string, expected: string, actual: unknown): ShardwireError {
  const shown = inspect(actual, { depth: 0, maxArrayLength: 4, maxStringLength: 60, breakLength: Infinity });
  return new ShardwireError('ERR_INVALID_ARGUMENT', `"${name}" must be ${expected}; got ${shown}.`);
}

/** Without the key's value, which may be a secret. */
export function unknownKey(name: string, key: string, known: readonly string[]): ShardwireError {
  const shown = JSON.stringify(key.slice(0, 60));
  return new ShardwireError(
    'ERR_INVALID_ARGUMENT',
    `"${name}" has the unknown key ${shown}; the nearest is "${nearestWord(key, known)}". It takes ${known.join(', ')}.`,
  );
}

export function protocolError(what: string): ShardwireError {
  return new ShardwireError('ERR_PROTOCOL', `The peer broke the protocol: ${what}.`);
}

export function messageOf(thrown: unknown): string {
  return thrown instanceof Error || isNativeError(thrown) ? thrown.message : inspect(thrown);
}

/** Wraps anything but a ShardwireError as ERR_INTERNAL. */
export function asShardwireError(thrown: unknown): ShardwireError {
  if (thrown instanceof ShardwireError) return thrown;
  return new ShardwireError('ERR_INTERNAL', `Internal error: ${messageOf(thrown)}`, { cause: thrown });
}

/** Raises what a user's callback threw as an uncaught exception, once the engine's own frames are off the stack. */
export function throwLater(thrown: unknown): void {
  nextTick(() => {
    throw thrown;
  });
}

/** Marking a buffer untransferable does not stop a byte ReadableStream, or `transfer()`, before Node 24. */
export function viewWasDetached(): ShardwireError {
  const problem =
    "An onView handler has detached its view's buffer, which held other messages too. Copy the view first.";
  return new ShardwireError('ERR_INVALID_ARGUMENT', problem);
}
