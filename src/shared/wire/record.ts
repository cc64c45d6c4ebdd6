/*
 * A stream is a sequence of records, one per message. Data fragments cut it at any multiple of 8 bytes.
 *
 *   0  u32  length of the message
 *   4  u32  zero
 *   8       the message, then zeros up to a multiple of 8
 */
export const RECORD_HEADER_BYTES = 8;
export const LONGEST_MESSAGE_BYTES = 2 ** 32 - 16;

export function recordBytes(messageBytes: number): number {
  return RECORD_HEADER_BYTES + messageBytes + ((0 - messageBytes) & 7);
}

export function writeRecordHeader(words: Int32Array, at: number, messageBytes: number): void {
  words[at / 4] = messageBytes;
  words[at / 4 + 1] = 0;
}

/** Clears the last 8 bytes of a record, before the message covers them: padding must not leak what lay there. */
export function clearPadding(words: Int32Array, end: number): void {
  words[end / 4 - 2] = words[end / 4 - 1] = 0;
}

export function messageBytesAt(words: Int32Array, at: number): number {
  return words[at >> 2] >>> 0;
}
