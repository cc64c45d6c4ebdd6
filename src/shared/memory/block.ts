import { addon } from '../native/addon.js';

/** A buffer, seen as bytes, and as integers of 2, 4 and 8 of them. */
export class Block {
  readonly bytes: Uint8Array;
  readonly halves: Uint16Array;
  readonly words: Int32Array;
  readonly quads: BigInt64Array;

  constructor(readonly buffer: ArrayBuffer) {
    this.bytes = new Uint8Array(buffer);
    this.halves = new Uint16Array(buffer, 0, Math.floor(buffer.byteLength / 2));
    this.words = new Int32Array(buffer, 0, Math.floor(buffer.byteLength / 4));
    this.quads = new BigInt64Array(buffer, 0, Math.floor(buffer.byteLength / 8));
  }
}

export const EMPTY_BLOCK = new Block(new ArrayBuffer(0));

/** From here up the addon copies: it avoids a slow case of `memcpy`, and the call no longer shows. */
const NATIVE_COPY_BYTES = 2048;

export function copyBytes(target: Uint8Array, at: number, source: Uint8Array, from: number, length: number): void {
  if (length >= NATIVE_COPY_BYTES) addon.copy(target, at, source, from, length);
  else if (length === source.length) target.set(source, at);
  else target.set(new Uint8Array(source.buffer, source.byteOffset + from, length), at);
}

/** Copies `length` bytes of pieces that lie `stride` apart in `source`, after the first `skipped` bytes of those. */
export function gatherBytes(
  target: Uint8Array,
  at: number,
  source: Uint8Array,
  from: number,
  pieceBytes: number,
  stride: number,
  skipped: number,
  length: number,
): void {
  const within = skipped % pieceBytes;
  let piece = from + ((skipped - within) / pieceBytes) * stride;
  let head = 0;
  if (within > 0 || length <= pieceBytes) {
    head = Math.min(length, pieceBytes - within);
    copyBytes(target, at, source, piece + within, head);
    piece += stride;
  }
  if (head < length) addon.copyPieces(target, at + head, pieceBytes, source, piece, stride, pieceBytes, length - head);
}

/** Copies `length` bytes to pieces that lie `stride` apart in `target`. */
export function scatterBytes(
  target: Uint8Array,
  at: number,
  source: Uint8Array,
  from: number,
  pieceBytes: number,
  stride: number,
  length: number,
): void {
  addon.copyPieces(target, at, stride, source, from, pieceBytes, pieceBytes, length);
}
