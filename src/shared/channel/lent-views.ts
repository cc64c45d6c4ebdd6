// The views that `onView` lends lie in memory that the engine uses again, for any connection, once the handler returns.
import { markAsUntransferable } from '../base/untransferable.js';
import type { Block } from '../memory/block.js';
import type { Message } from './payload.js';

/** Up to this size, copying a message to where a view is ready costs less than making a view. */
const MAX_MOVED_BYTES = 128;

const scratch = new BigInt64Array(MAX_MOVED_BYTES / 8);
const scratchBuffer = scratch.buffer;
markAsUntransferable(scratchBuffer);
const scratchViews = Array.from(
  { length: MAX_MOVED_BYTES + 1 },
  (_, length) => new Uint8Array(scratchBuffer, 0, length),
);

let lentBuffer: ArrayBufferLike | undefined;

/** Brackets the calls of a view's handler, with the buffer that its messages lie in. These calls never nest. */
export function setLentBuffer(buffer: ArrayBufferLike | undefined): void {
  lentBuffer = buffer;
}

/** A view that is valid until the next call, of a message whose record lies whole in the block. */
export function lend({ buffer, quads }: Block, offset: number, messageBytes: number): Uint8Array {
  if (messageBytes > MAX_MOVED_BYTES || scratch.length === 0) return new Uint8Array(buffer, offset, messageBytes);
  for (let to = 0, from = offset >>> 3; to << 3 < messageBytes; to++, from++) scratch[to] = quads[from];
  return scratchViews[messageBytes];
}

export function isLent(view: ArrayBufferView): boolean {
  return lentBuffer !== undefined && (view.buffer === lentBuffer || view.buffer === scratchBuffer);
}

/** For a call that borrows: the view itself, or a copy if it is lent. */
export function keepable(view: Uint8Array): Uint8Array {
  return isLent(view) ? new Uint8Array(view) : view;
}

/** How much of a message `keepableMessage` would copy. */
export function lentBytesOf(message: Message): number {
  if (lentBuffer === undefined) return 0;
  const parts = message instanceof Uint8Array ? [message] : message;
  return parts.reduce((sum, part) => (isLent(part) ? sum + part.length : sum), 0);
}

export function keepableMessage(message: Message): Message {
  return message instanceof Uint8Array ? keepable(message) : message.map(keepable);
}
