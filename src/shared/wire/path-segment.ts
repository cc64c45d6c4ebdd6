/*
 * The segments with which a udp link moves to another address of the connector's. Each has exactly one flag.
 *
 *   Challenge  a header, with a nonce in the place of the number and the stamp
 *   Response   a header with the Challenge's nonce, then a proof
 *   Fin        a header with a nonce of 0, then a proof
 *
 * A proof is the first 16 bytes of the HMAC-SHA256 of the header. Its key comes with the handshake's answer and is in
 * no datagram, so whoever has only seen the link's datagrams cannot make one.
 */
import { createHmac, timingSafeEqual } from 'node:crypto';
import { Flag, type Identity, Segment, Size } from './segment.js';

export const PATH_KEY_BYTES = 16;
const PROOF_BYTES = 16;
export const PROVEN_SEGMENT_BYTES = Size.Header + PROOF_BYTES;

export type Nonce = readonly [low: number, high: number];
export type PathIdentity = Pick<Identity, 'tokenLow' | 'tokenHigh' | 'generation'>;

export function nonceOf({ number, stamp }: Segment): Nonce {
  return [number, stamp];
}

/** No segment is smaller, so answering one with it amplifies nothing. */
export function makeChallenge(identity: PathIdentity, nonce: Nonce): Uint8Array {
  return makeHeader(identity, Flag.Challenge, nonce, Size.Header);
}

export function makeProven(identity: PathIdentity, flag: Flag, nonce: Nonce, key: Uint8Array): Uint8Array {
  const bytes = makeHeader(identity, flag, nonce, PROVEN_SEGMENT_BYTES);
  const mac = createHmac('sha256', key).update(bytes.subarray(0, Size.Header)).digest();
  bytes.set(mac.subarray(0, PROOF_BYTES), Size.Header);
  return bytes;
}

/** Whether `bytes` is just what `makeProven` gives. */
export function isProven(bytes: Uint8Array, ...expected: Parameters<typeof makeProven>): boolean {
  return bytes.length === PROVEN_SEGMENT_BYTES && timingSafeEqual(bytes, makeProven(...expected));
}

function makeHeader(
  { tokenLow, tokenHigh, generation }: PathIdentity,
  flag: Flag,
  nonce: Nonce,
  length: number,
): Uint8Array {
  const buffer = new ArrayBuffer(length);
  const segment = new Segment(new Int32Array(buffer)).begin(tokenLow, tokenHigh, generation);
  segment.addFlags(flag);
  segment.setNonce(...nonce);
  segment.grow(length);
  return new Uint8Array(buffer);
}
