/*
 * A fragment that has been posted, but that its sender may still append to. Three fields of the header serve for this:
 *
 *   length   1 while it is open, then the final length   whoever gets there first, atomically
 *   sealing  1 once a reader has begun to seal it        the reader
 *   written  the length so far, in units of 8 bytes      the sender
 *
 * The sender stores `written` and then reads `sealing`; a reader stores `sealing` and then reads `written`. Given a
 * fence between the two steps on each side, at least one sees the other, so every append is either in the sealed
 * fragment or known to have failed.
 *
 * A fence is a quarter of the cost of packing a small message, and readers rarely seal. So within one process the
 * sender leaves it out, and the reader has the kernel run one on every thread.
 */
import { HeaderField } from './fragment.js';

/** `sealing` and `written` lie in the word of the kind. */
const enum Bits {
  Open = 1,
  Sealing = 1 << (8 * (HeaderField.Sealing - HeaderField.Kind)),
  WrittenShift = 8 * (HeaderField.Written - HeaderField.Kind),
}

/** The views that an open fragment is reached through. */
export interface FragmentViews {
  readonly bytes: Uint8Array;
  readonly halves: Uint16Array;
  readonly words: Int32Array;
}

/** Before the fragment is posted. */
export function markOpen({ words, halves }: FragmentViews, at: number, length: number): void {
  words[(at + HeaderField.Length) >> 2] = Bits.Open;
  halves[(at + HeaderField.Written) >> 1] = length >> 3;
}

export function isOpen(words: Int32Array, at: number): boolean {
  return (Atomics.load(words, (at + HeaderField.Length) >> 2) & Bits.Open) !== 0;
}

/** For the sender: publishes what it has written past `length`. False if the fragment was sealed without that. */
export function tryGrow(views: FragmentViews, at: number, length: number, grown: number, fences: boolean): boolean {
  let sealing: number;
  if (fences) {
    const added = ((grown - length) >> 3) << Bits.WrittenShift;
    sealing = Atomics.add(views.words, (at + HeaderField.Kind) >> 2, added) & Bits.Sealing;
  } else {
    views.halves[(at + HeaderField.Written) >> 1] = grown >> 3;
    sealing = views.bytes[at + HeaderField.Sealing];
  }
  return sealing === 0 || sealAt(views.words, at, length) === grown;
}

/** Makes `length` final, unless another is already. Returns the one that is. */
export function sealAt(words: Int32Array, at: number, length: number): number {
  const seen = Atomics.compareExchange(words, (at + HeaderField.Length) >> 2, Bits.Open, length);
  return seen & Bits.Open ? length : seen;
}

/** For a reader. Unless the sender fences by itself, `fenceAllThreads` must be given. */
export function sealAsWritten({ words }: FragmentViews, at: number, fenceAllThreads?: () => void): void {
  Atomics.or(words, (at + HeaderField.Kind) >> 2, Bits.Sealing);
  fenceAllThreads?.();
  const length = (Atomics.load(words, (at + HeaderField.Kind) >> 2) >>> Bits.WrittenShift) << 3;
  // Processors that reorder stores may have shown `written` ahead of the bytes.
  fenceAllThreads?.();
  sealAt(words, at, length);
}
