/*
 * A fragment is a header and a payload, little-endian, starting on an 8-byte boundary.
 *
 *    0  u32  length   of the payload, a multiple of 8; in memory, bit 0 marks a fragment as open
 *    4  u32  kind
 *    8  u64  subject  a stream's id or a mark, as the kind says; below 2^53
 *
 * A sender may still append to an open fragment, by a compare-and-swap on the length. Whoever wants to read it seals
 * it first, which makes the sender's next swap fail.
 */
export const HEADER_BYTES = 16;
/** Holds the record of a 1 MiB message. */
export const MAX_PAYLOAD_BYTES = 1024 * 1024 + 64;

export const enum Kind {
  /** The next bytes of a stream's records. */
  Data = 1,
  /** The stream's unfinished message will not be finished. */
  Cancel = 2,
  Open = 3,
  End = 4,
  Reset = 5,
  Credit = 6,
  /** Asks the peer's shard to acknowledge all that came before. */
  Mark = 7,
  Close = 8,
  /** The peer's Close has arrived, and with it all that the peer sent. */
  Done = 9,
  Probe = 10,
  Ready = 11,
  /** Between two tcp devices: a sign of life, with the last mark seen. */
  Pulse = 12,
  /** Between two shm devices: the next fragment is at the offset that the subject gives. */
  Jump = 13,
}

const enum Word {
  Length,
  Kind,
  SubjectLow,
  SubjectHigh,
}
const OPEN = 1;
const TWO_TO_32 = 2 ** 32;

export function writeHeader(words: Int32Array, at: number, kind: Kind, subject: number, length: number): void {
  const index = at >> 2;
  words[index + Word.Length] = length;
  words[index + Word.Kind] = kind;
  writeU53(words, index + Word.SubjectLow, subject);
}

export function writeU53(words: Int32Array, index: number, value: number): void {
  words[index] = value;
  words[index + 1] = value < TWO_TO_32 ? 0 : value / TWO_TO_32;
}

/** Inexact for a value beyond 2^53, which no stream has. */
export function readU53(words: Int32Array, index: number): number {
  const high = words[index + 1];
  return high === 0 ? words[index] >>> 0 : (high >>> 0) * TWO_TO_32 + (words[index] >>> 0);
}

export function lengthOf(words: Int32Array, at: number): number {
  return words[(at >> 2) + Word.Length];
}

export function kindOf(words: Int32Array, at: number): Kind {
  return words[(at >> 2) + Word.Kind];
}

export function subjectOf(words: Int32Array, at: number): number {
  return readU53(words, (at >> 2) + Word.SubjectLow);
}

export function isValidLength(length: number): boolean {
  return length >= 0 && length <= MAX_PAYLOAD_BYTES && (length & 7) === 0;
}

/** Before the fragment is published. */
export function markOpen(words: Int32Array, at: number): void {
  words[(at >> 2) + Word.Length] |= OPEN;
}

export function isOpen(words: Int32Array, at: number): boolean {
  return (Atomics.load(words, (at >> 2) + Word.Length) & OPEN) !== 0;
}

/** Publishes bytes that were written past an open fragment's end. False if it has been sealed. */
export function tryGrow(words: Int32Array, at: number, length: number, grown: number): boolean {
  return Atomics.compareExchange(words, (at >> 2) + Word.Length, length | OPEN, grown | OPEN) === (length | OPEN);
}

export function seal(words: Int32Array, at: number): void {
  Atomics.and(words, (at >> 2) + Word.Length, ~OPEN);
}
