/*
 * A region's file ends in GUARDS_BYTES of guards, at the next multiple of that size. A guard is one word, by which the
 * owner and a peer that has mapped the region agree on one exposure:
 *
 *   bits 16-31  generation  the owner, when an exposure begins and when it is over
 *   bit  15     revoked     the owner
 *   bits 0-14   operations  the peer, while they touch the region
 */
export const GUARDS_BYTES = 64 * 1024;
export const GUARD_COUNT = GUARDS_BYTES / 4;

const GENERATION_SHIFT = 16;
export const REVOKED = 1 << 15;
const OPERATIONS = REVOKED - 1;

export function guardsOffset(regionBytes: number): number {
  return Math.ceil(regionBytes / GUARDS_BYTES) * GUARDS_BYTES;
}

/** One exposure's guard, on either side. */
export class Guard {
  constructor(
    private readonly guards: Int32Array,
    readonly index: number,
    readonly generation: number,
  ) {}

  /** For the owner. Generation 0 is left out, since that is how freed memory reads. */
  static renew(guards: Int32Array, index: number): Guard {
    const generation = ((Atomics.load(guards, index) >>> GENERATION_SHIFT) % 0xffff) + 1;
    Atomics.store(guards, index, generation << GENERATION_SHIFT);
    return new Guard(guards, index, generation);
  }

  revoke(): void {
    Atomics.or(this.guards, this.index, REVOKED);
  }

  /** For the owner, when it no longer waits for operations. */
  retire(): void {
    Guard.renew(this.guards, this.index).revoke();
  }

  get isBusy(): boolean {
    return (Atomics.load(this.guards, this.index) & OPERATIONS) !== 0;
  }

  get isCurrent(): boolean {
    return Atomics.load(this.guards, this.index) >>> GENERATION_SHIFT === this.generation;
  }

  /** For the peer: the bits that tell this exposure from others, and their value. */
  get identity(): [mask: number, value: number] {
    return [(-1 << GENERATION_SHIFT) >>> 0, (this.generation << GENERATION_SHIFT) >>> 0];
  }
}
