/*
 * What the rails of a bond carry. The bond's own fragments, headers and all, are joined into one run of bytes, and a
 * position counts those bytes.
 *
 * A Stripe's payload is a part of that run. Its subject is the position in units of 8 bytes, doubled, plus a bit that
 * flips from each of a rail's Stripes to the next. So two in a row have one subject only if the device has cut them.
 *
 * A StripeAck has the subject 0 and this payload:
 *
 *   0  u64  delivered  the position up to which the bond's shard has taken the bytes, in units of 8
 *   8  u64  received   the payloads of all Stripes that have come on this rail, in units of 8
 *  16  u64  flags
 */
import { readU53, writeU53 } from './fragment.js';

/** No Stripe ends further than this beyond `delivered`. */
export const BOND_WINDOW_BYTES = 16 * 1024 * 1024;
/** The highest position that a subject can hold. */
export const LAST_POSITION = 2 ** 55 - 8;
export const ACK_BYTES = 24;

export const enum AckFlag {
  /** Asks for a StripeAck at once, which then has Pong. */
  Ping = 1,
  Pong = 2,
}

export interface StripeAck {
  readonly delivered: number;
  readonly receivedBytes: number;
  readonly flags: number;
}

export function stripeSubject(position: number, ordinal: number): number {
  return position / 4 + (ordinal % 2);
}

export function stripePosition(subject: number): number {
  return Math.floor(subject / 2) * 8;
}

export function writeAck(words: Int32Array, at: number, { delivered, receivedBytes, flags }: StripeAck): void {
  writeU53(words, at >> 2, delivered / 8);
  writeU53(words, (at >> 2) + 2, receivedBytes / 8);
  writeU53(words, (at >> 2) + 4, flags);
}

export function readAck(words: Int32Array, at: number): StripeAck {
  return {
    delivered: 8 * readU53(words, at >> 2),
    receivedBytes: 8 * readU53(words, (at >> 2) + 2),
    flags: words[(at >> 2) + 4],
  };
}
