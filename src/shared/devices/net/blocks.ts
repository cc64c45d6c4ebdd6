// The buffers of all net links of a thread. A link holds one only while it has bytes in it.
import { markAsUntransferable } from '../../base/untransferable.js';
import { Block } from '../../memory/block.js';

/** The largest holds a fragment of the full size, and the read that completes it. */
const SIZES = [4 * 1024, 192 * 1024, 1280 * 1024];
const MAX_SPARES = 8;

/** By size. They are held weakly, so that a thread that has gone quiet keeps none. */
const spares = new Map(SIZES.map((size) => [size, [] as WeakRef<Block>[]]));
const references = new WeakMap<Block, WeakRef<Block>>();

/** It may hold what another link has left there. */
export function takeBlock(minBytes: number): Block {
  const size = SIZES.find((each) => each >= minBytes) ?? minBytes;
  for (let spare; (spare = spares.get(size)?.pop());) {
    const block = spare.deref();
    if (block) return block;
  }
  const block = new Block(new ArrayBuffer(size));
  markAsUntransferable(block.buffer);
  references.set(block, new WeakRef(block));
  return block;
}

/** One that a handler has detached has no size, and is not kept. */
export function releaseBlock(block: Block): void {
  const [alike, reference] = [spares.get(block.bytes.length), references.get(block)];
  if (alike && reference && alike.length < MAX_SPARES) alike.push(reference);
}
