import { markAsUntransferable } from 'node:worker_threads';
import { ShardwireError } from '../base/errors.js';
import { type Block, copyBytes } from '../memory/block.js';
import { allocateBuffer } from '../memory/heap.js';

/** From this size up, a message has an ArrayBuffer of its own. */
const OWN_BUFFER_BYTES = 64 * 1024;
/** Smaller messages share slabs, as Node's own small Buffers do. One that is kept keeps its slab. */
const SLAB_BYTES = 64 * 1024;
/** Neighbouring records are copied out together: one copy of this size costs about as much as three of 64 bytes. */
const RUN_BYTES = 4096;

/** Up to this size, copying a message to where a view is ready costs less than making a view. */
const LARGEST_MOVED_BYTES = 128;

/** What `subarray` makes its Buffers with. `Buffer.from` would double the cost by its checks. */
const BufferOver = (Buffer as unknown as Record<symbol, unknown>)[Symbol.species] as new (
  buffer: ArrayBufferLike,
  offset: number,
  length: number,
) => Buffer;

const desk = new BigInt64Array(LARGEST_MOVED_BYTES / 8);
markAsUntransferable(desk.buffer);
const deskViews = Array.from(
  { length: LARGEST_MOVED_BYTES + 1 },
  (_, length) => new Uint8Array(desk.buffer, 0, length),
);

const NO_RUN = new ArrayBuffer(0);

let slab = new Uint8Array(0);
let slabUsed = 0;
/** The last buffer that a view was assembled in. Fresh pages cost more than the copy into them. */
let spare: WeakRef<Uint8Array> | undefined;

function takeFromSlab(byteCount: number): number {
  if (slabUsed + byteCount > slab.length || slab.length === 0) {
    slab = new Uint8Array(allocateBuffer(SLAB_BYTES).buffer);
    // Transferring one message must not take its neighbours along.
    markAsUntransferable(slab.buffer);
    slabUsed = 0;
  }
  const at = slabUsed;
  slabUsed += (byteCount + 7) & ~7;
  return at;
}

/** A view that is valid until the next call, of a message whose record lies whole in the block. */
export function lend({ buffer, quads }: Block, offset: number, messageBytes: number): Uint8Array {
  if (messageBytes > LARGEST_MOVED_BYTES || desk.length === 0) return new Uint8Array(buffer, offset, messageBytes);
  for (let to = 0, from = offset >>> 3; to << 3 < messageBytes; to++, from++) desk[to] = quads[from];
  return deskViews[messageBytes];
}

/** Marking a buffer untransferable does not stop a byte ReadableStream, or `transfer()`, before Node 24. */
export function viewWasDetached(): ShardwireError {
  const problem =
    "An onView handler has detached its view's buffer, which held other messages too. Copy the view first.";
  return new ShardwireError('ERR_INVALID_ARGUMENT', problem);
}

/** Memory for a message that the application may keep. The caller fills all of it. */
export function allocateOwned(messageBytes: number): Buffer {
  if (messageBytes >= OWN_BUFFER_BYTES) return allocateBuffer(messageBytes);
  const at = takeFromSlab(messageBytes);
  return new BufferOver(slab.buffer, at, messageBytes);
}

/** Memory for a message that is valid only until it is given to `recycle`. */
export function allocateBorrowed(messageBytes: number): Uint8Array {
  const reusable = spare?.deref();
  if (!reusable || reusable.length < messageBytes) return new Uint8Array(allocateBuffer(messageBytes).buffer);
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
    return new BufferOver(this.run, offset + this.shift, messageBytes);
  }
}
