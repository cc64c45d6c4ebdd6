import { markAsUntransferable } from 'node:worker_threads';
import { type Block, copyBytes } from '../memory/block.js';

/** From this size up, a message has an ArrayBuffer of its own. */
const OWN_BUFFER_BYTES = 64 * 1024;
/** Smaller messages share slabs, as Node's own small Buffers do. One that is kept keeps its slab. */
const SLAB_BYTES = 64 * 1024;
/** Neighbouring records are copied out together: one copy of this size costs about as much as three of 64 bytes. */
const RUN_BYTES = 4096;

const NO_RUN = new ArrayBuffer(0);

let slab = new Uint8Array(0);
let slabUsed = 0;
/** The last buffer that a view was assembled in. Fresh pages cost more than the copy into them. */
let spare: WeakRef<Uint8Array> | undefined;

function takeFromSlab(byteCount: number): number {
  if (slabUsed + byteCount > slab.length || slab.length === 0) {
    slab = new Uint8Array(SLAB_BYTES);
    // Transferring one message must not take its neighbours along.
    markAsUntransferable(slab.buffer);
    slabUsed = 0;
  }
  const at = slabUsed;
  slabUsed += (byteCount + 7) & ~7;
  return at;
}

/** Memory for a message that the application may keep. The caller fills all of it. */
export function allocateOwned(messageBytes: number): Buffer {
  if (messageBytes >= OWN_BUFFER_BYTES) return Buffer.allocUnsafeSlow(messageBytes);
  const at = takeFromSlab(messageBytes);
  return Buffer.from(slab.buffer, at, messageBytes);
}

/** Memory for a message that is valid only until it is given to `recycle`. */
export function allocateBorrowed(messageBytes: number): Uint8Array {
  const reusable = spare?.deref();
  if (!reusable || reusable.length < messageBytes) return new Uint8Array(Buffer.allocUnsafeSlow(messageBytes).buffer);
  spare = undefined;
  return new Uint8Array(reusable.buffer, 0, messageBytes);
}

export function recycle(message: Uint8Array): void {
  // It is empty if the handler has transferred its buffer.
  if (message.length > 0) spare = new WeakRef(new Uint8Array(message.buffer));
}

/** Copies messages out of one stretch of records, for the application to keep. */
export class MessageCopier {
  private run: ArrayBufferLike = NO_RUN;
  /** What to add to an offset in the source to get the one in `run`, which holds the source up to `runEnd`. */
  private shift = 0;
  private runEnd = 0;

  /** Call it when the stretch is done with, or has changed. */
  reset(): void {
    this.run = NO_RUN;
    this.runEnd = 0;
  }

  /** `end` is that of the stretch. */
  copy({ bytes }: Block, offset: number, messageBytes: number, end: number): Buffer {
    if (messageBytes >= RUN_BYTES) {
      const message = allocateOwned(messageBytes);
      copyBytes(message, 0, bytes, offset, messageBytes);
      return message;
    }
    if (offset + messageBytes > this.runEnd) {
      const runBytes = Math.min(RUN_BYTES, end - offset);
      const at = takeFromSlab(runBytes);
      copyBytes(slab, at, bytes, offset, runBytes);
      this.run = slab.buffer;
      this.shift = at - offset;
      this.runEnd = offset + runBytes;
    }
    return Buffer.from(this.run, offset + this.shift, messageBytes);
  }
}
