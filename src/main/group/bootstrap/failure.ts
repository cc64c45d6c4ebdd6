// Encodes errors for other ranks, and decodes theirs.
import { messageOf, protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { MAX_RANKS } from '../../../shared/wire/group.js';
import { decodeFrame, type FieldValues, type Frame } from '../../../shared/wire/handshake.js';
import { MAX_REASON_LENGTH, readReason } from '../../cm/control-channel.js';

/** Anything but a ShardwireError is an abort, which the other ranks see as the loss of this one. */
export function writeFailure(error: unknown): FieldValues {
  const { code, rank } = error instanceof ShardwireError ? error : { code: 'ERR_PEER_LOST', rank: undefined };
  return { code, rank, reason: messageOf(error).slice(0, MAX_REASON_LENGTH) };
}

export function readFailure(frame: Frame): ShardwireError {
  const rank = frame.has('rank') ? frame.integer('rank', 0, MAX_RANKS) : undefined;
  return new ShardwireError(frame.text('code').slice(0, 32), readReason(frame), { rank });
}

/** Returns the frame, or throws the failure that it reports. */
export function unlessFailure(frame: Frame): Frame {
  if (frame.has('code')) throw readFailure(frame);
  return frame;
}

export function readWhole(bytes: Buffer): Frame {
  const frame = decodeFrame(bytes, bytes.length);
  if (!frame) throw protocolError("a group's frame is cut short");
  return frame;
}
