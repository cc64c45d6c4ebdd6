import type { Layout } from './layout.js';

/** Nobody sleeps on this lock and nobody steals it: what a holder left half done when it died stays locked. */
export class TryLock {
  private readonly held: Int32Array;

  constructor(layout: Layout) {
    this.held = layout.words(1);
  }

  tryAcquire(): boolean {
    return Atomics.compareExchange(this.held, 0, 0, 1) === 0;
  }

  release(): void {
    Atomics.store(this.held, 0, 0);
  }
}
