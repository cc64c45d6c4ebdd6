import { addon } from '../native/addon.js';

/** A buffer, seen as bytes, half words and words. */
export class Block {
  readonly bytes: Uint8Array;
  readonly halves: Uint16Array;
  readonly words: Int32Array;

  constructor(readonly buffer: ArrayBuffer) {
    this.bytes = new Uint8Array(buffer);
    this.halves = new Uint16Array(buffer, 0, Math.floor(buffer.byteLength / 2));
    this.words = new Int32Array(buffer, 0, Math.floor(buffer.byteLength / 4));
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
