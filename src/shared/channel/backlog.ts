import { markAsUntransferable } from '../base/untransferable.js';
import type { ShardwireError } from '../base/errors.js';
import { List } from '../base/list.js';
import type { Block } from '../memory/block.js';
import { Chunk } from './payload.js';

/** How a stream has ended for its receiver: cleanly, or with a cause. */
export interface Outcome {
  readonly cause: ShardwireError | undefined;
}

/**
 * Where the records that have arrived on a stream wait. On a shared connection it lies between two threads: the hub's
 * receiver only adds to it, and another thread's only takes from it.
 */
export interface Backlog {
  readonly isEmpty: boolean;
  /** Throws if there is no memory. */
  append?(block: Block, offset: number, byteCount: number): void;
  /** Drops up to that many of the latest bytes. Returns how many the caller is to give credit for. */
  truncate?(byteCount: number): number;
  /** The oldest bytes, for a consumer that wants them. */
  peek?(): Chunk | undefined;
  /** Called before each message's handler, with the offset past its record. */
  markDelivered?(end: number): void;
  /** The chunk from `peek` has been delivered up to its `start`. */
  advance?(chunk: Chunk): void;
  /** Takes or frees the receiver role. False if another thread has it. */
  hold?(holds: boolean): boolean;
  /** Called after each change to the receiver, outside its handlers. */
  onSettled?(outcome: Outcome | undefined): void;
  clear(cause: ShardwireError): void;
}

/** A backlog in this thread's own memory. */
export class HeapBacklog implements Backlog {
  private readonly chunks = new List<Chunk>();

  get isEmpty(): boolean {
    return !this.chunks.first;
  }

  append({ bytes }: Block, offset: number, byteCount: number): void {
    let chunk = this.chunks.last;
    if (!chunk || chunk.spareBytes < byteCount) {
      chunk = Chunk.withRoom(byteCount, chunk);
      // Handlers get views of it.
      markAsUntransferable(chunk.block.buffer);
      this.chunks.push(chunk);
    }
    chunk.appendBytes(bytes, offset, byteCount);
  }

  truncate(byteCount: number): number {
    const { chunks } = this;
    let excess = byteCount;
    for (let chunk = chunks.last; chunk && excess > 0; chunk = chunks.last) {
      const cut = Math.min(excess, chunk.remainingBytes);
      chunk.end -= cut;
      excess -= cut;
      if (chunk.remainingBytes === 0) chunks.remove(chunk);
    }
    return byteCount - excess;
  }

  peek(): Chunk | undefined {
    return this.chunks.first;
  }

  advance(chunk: Chunk): void {
    if (chunk.remainingBytes === 0 && this.chunks.has(chunk)) this.chunks.remove(chunk);
  }

  clear(): void {
    while (this.chunks.shift());
  }
}
