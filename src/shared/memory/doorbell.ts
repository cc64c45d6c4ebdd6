import { addon } from '../native/addon.js';

/**
 * Wakes a thread, at the price of a system call only when it sleeps.
 *
 * The owner calls `arm`, looks for work once more, and then sleeps. Others publish their work and then `ring`.
 * One of the two is bound to see the other's write.
 */
export class Doorbell {
  constructor(
    readonly fd: number,
    /** One shared word: 1 while the owner wants to be rung. */
    readonly armed: Int32Array,
  ) {}

  arm(): void {
    Atomics.store(this.armed, 0, 1);
    // On arm64 a plain read may overtake a store, but not a load that follows the store.
    Atomics.load(this.armed, 0);
  }

  disarm(): void {
    if (this.armed[0] === 1) Atomics.store(this.armed, 0, 0);
  }

  ring(): void {
    if (takeFlag(this.armed, 0)) addon.ringDoorbell(this.fd);
  }
}

/** Clears a flag; true if it was set. Reading first keeps the cache line shared while the flag is clear. */
export function takeFlag(words: Int32Array, index: number): boolean {
  return Atomics.load(words, index) !== 0 && Atomics.exchange(words, index, 0) !== 0;
}
