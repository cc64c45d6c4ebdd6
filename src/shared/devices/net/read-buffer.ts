import { EMPTY_BLOCK } from '../../memory/block.js';
import { releaseBlock, takeBlock } from './blocks.js';

/** Bytes that have arrived, in one piece from `start` to `end`. They are consumed in multiples of 8, and so stay aligned. */
export class ReadBuffer {
  block = EMPTY_BLOCK;
  start = 0;
  end = 0;

  get length(): number {
    return this.end - this.start;
  }

  append(bytes: Uint8Array): void {
    this.reserve(bytes.length);
    this.block.bytes.set(bytes, this.end);
    this.end += bytes.length;
  }

  /** Makes room for that much behind `end`. */
  reserve(byteCount: number): void {
    const { block, start, end, length } = this;
    if (end + byteCount <= block.bytes.length) return;
    if (length + byteCount <= block.bytes.length) {
      block.bytes.copyWithin(0, start, end);
    } else {
      this.block = takeBlock(length + byteCount);
      this.block.bytes.set(block.bytes.subarray(start, end));
      releaseBlock(block);
    }
    this.start = 0;
    this.end = length;
  }

  /** Gives the block back if it is empty. */
  trim(): void {
    if (this.length > 0) return;
    releaseBlock(this.block);
    this.block = EMPTY_BLOCK;
    this.start = this.end = 0;
  }
}
