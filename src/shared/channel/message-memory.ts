import { markAsUntransferable } from '../base/untransferable.js';
import { setTimeout } from '../base/timers.js';
import { type Block, copyBytes } from '../memory/block.js';
import { allocateBuffer } from '../memory/heap.js';

/** From this size up, a message has an ArrayBuffer of its own. */
const OWN_BUFFER_BYTES = 64 * 1024;
/** Smaller messages share slabs, as Node's own small Buffers do. One that is kept keeps its slab. */
const MAX_SLAB_BYTES = 64 * 1024;
const MIN_SLAB_BYTES = 512;
/** Slabs start small again this often, so a connection that is quiet holds none. */
const SLAB_LIFETIME_MS = 1000;
/** Neighbouring records are copied out together: one copy of this size costs about as much as three of 64 bytes. */
const RUN_BYTES = 4096;

/** What `subarray` makes its Buffers with. `Buffer.from` would double the cost by its checks. */
const BufferOver = (Buffer as unknown as Record<symbol, unknown>)[Symbol.species] as new (
  buffer: ArrayBufferLike,
  offset: number,
  length: number,
) => Buffer;

const NO_RUN = new ArrayBuffer(0);
const NO_SLAB = new Uint8Array(NO_RUN);
const slabHolders = new Set<MessageMemory>();

function dropSlabs(): void {
  for (const memory of slabHolders) memory.slab = NO_SLAB;
  slabHolders.clear();
}

/**
 * Where one connection's messages are put. No buffer serves two connections, since the application can detach one,
 * or read past its message.
 */
export class MessageMemory {
  slab: Uint8Array = NO_SLAB;
  private slabUsed = 0;
  /** The last buffer that a view was assembled in. Fresh pages cost more than the copy into them. */
  private spare: WeakRef<Uint8Array> | undefined = undefined;

  /** Memory for a message that the application may keep. The caller fills all of it. */
  allocateOwned(messageBytes: number): Buffer {
    if (messageBytes >= OWN_BUFFER_BYTES) return allocateBuffer(messageBytes);
    const at = this.takeFromSlab(messageBytes);
    return new BufferOver(this.slab.buffer, at, messageBytes);
  }

  /** Memory for a message that is valid only until it is given to `recycle`. */
  allocateBorrowed(messageBytes: number): Uint8Array {
    const reusable = this.spare?.deref();
    if (!reusable || reusable.length < messageBytes) return new Uint8Array(allocateBuffer(messageBytes).buffer);
    this.spare = undefined;
    return new Uint8Array(reusable.buffer, 0, messageBytes);
  }

  recycle(message: Uint8Array): void {
    // It is empty if the handler has transferred its buffer.
    if (message.length > 0) this.spare = new WeakRef(new Uint8Array(message.buffer));
  }

  /** Returns the offset in `slab`, which may be a new one. */
  takeFromSlab(byteCount: number): number {
    const { length } = this.slab;
    if (this.slabUsed + byteCount > length || length === 0) {
      const slabBytes = Math.max(Math.min(4 * length, MAX_SLAB_BYTES), MIN_SLAB_BYTES, byteCount);
      this.slab = new Uint8Array(allocateBuffer(slabBytes).buffer);
      // Transferring one message must not take its neighbours along.
      markAsUntransferable(this.slab.buffer);
      this.slabUsed = 0;
      if (slabHolders.size === 0) setTimeout(dropSlabs, SLAB_LIFETIME_MS).unref();
      slabHolders.add(this);
    }
    const at = this.slabUsed;
    this.slabUsed += (byteCount + 7) & ~7;
    return at;
  }
}

/** Copies messages out of one stretch of records, for the application to keep. */
export class MessageCopier {
  /** Empty if the application has detached it, through an earlier message. */
  private slab: Uint8Array = NO_SLAB;
  private run: ArrayBufferLike = NO_RUN;
  /** What to add to an offset in the source to get the one in `run`, which holds the source up to `runEnd`. */
  private shift = 0;
  private runEnd = 0;

  constructor(private readonly memory: MessageMemory) {}

  /** Call it when the stretch is done with, or has changed. */
  reset(): void {
    this.slab = NO_SLAB;
    this.run = NO_RUN;
  }

  /** `end` is that of the stretch. */
  copy({ bytes }: Block, offset: number, messageBytes: number, end: number): Buffer {
    const { memory } = this;
    if (messageBytes >= RUN_BYTES) {
      const message = memory.allocateOwned(messageBytes);
      copyBytes(message, 0, bytes, offset, messageBytes);
      return message;
    }
    if (offset + messageBytes > this.runEnd || this.slab.length === 0) {
      const runBytes = Math.min(RUN_BYTES, end - offset);
      const at = memory.takeFromSlab(runBytes);
      this.slab = memory.slab;
      copyBytes(this.slab, at, bytes, offset, runBytes);
      this.run = this.slab.buffer;
      this.shift = at - offset;
      this.runEnd = offset + runBytes;
    }
    return new BufferOver(this.run, offset + this.shift, messageBytes);
  }
}
