// Buffers from Node's heap. Filling a large one costs mostly page faults, at several times the copy.
import { setTimeout } from '../base/timers.js';
import { addon, hasAddon } from '../native/addon.js';

const MIN_PINNED_BYTES = 64 * 1024;
/** glibc maps a larger block by itself, outside its heap. */
const MAX_PINNED_BYTES = 32 * 1024 * 1024;
/** Where a block that glibc has mapped by itself starts in its page. It lies above the heap, and keeps none of it. */
const MAPPED_OFFSET = 16;
const PAGE_BYTES = 4096;
const PIN_MS = 1000;
const HUGE_PAGE_BYTES = 2 * 1024 * 1024;

/**
 * V8 frees buffers in batches, after which glibc would give the top of its heap back, only to fault it in again.
 * Holding the highest buffer for a moment keeps the pages below it for the next ones.
 */
let pin: { readonly bytes: Uint8Array; readonly address: number } | undefined;

/** With an ArrayBuffer of its own, and not zeroed. */
export function allocateBuffer(byteCount: number): Buffer<ArrayBuffer> {
  const bytes = Buffer.allocUnsafeSlow(byteCount);
  if (byteCount < MIN_PINNED_BYTES || !hasAddon) return bytes;
  if (byteCount <= MAX_PINNED_BYTES) pinIfHighest(bytes);
  // Not from the start, or a peer could take up a huge page with each byte that it sends.
  if (byteCount >= 3 * HUGE_PAGE_BYTES) addon.preferHugePages(bytes.subarray(HUGE_PAGE_BYTES));
  return bytes;
}

function pinIfHighest(bytes: Uint8Array): void {
  const address = addon.addressOf(bytes);
  if (address % PAGE_BYTES === MAPPED_OFFSET) return;
  if (!pin) setTimeout(unpin, PIN_MS).unref();
  if (!pin || address > pin.address) pin = { bytes, address };
}

function unpin(): void {
  pin = undefined;
}
