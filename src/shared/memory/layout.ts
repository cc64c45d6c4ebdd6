import { messageOf, ShardwireError } from '../base/errors.js';

const CACHE_LINE_BYTES = 64;
export const CACHE_LINE_WORDS = CACHE_LINE_BYTES / 4;

/** A large SharedArrayBuffer starts this far past a cache line. */
const BASE_SKEW_BYTES = 16;

/**
 * Deals out a SharedArrayBuffer in parts that each start a cache line. Threads that ask for the same parts in the
 * same order see the same memory.
 */
export class Layout {
  private offset = CACHE_LINE_BYTES - BASE_SKEW_BYTES;

  /** Without a buffer it only measures, and every part is empty. */
  constructor(private readonly buffer?: SharedArrayBuffer) {}

  static measure(build: (layout: Layout) => unknown): number {
    const layout = new Layout();
    build(layout);
    return layout.offset;
  }

  /** A zeroed buffer with room for all that `build` asks for. Its pages cost nothing until they are touched. */
  static allocate(build: (layout: Layout) => unknown): SharedArrayBuffer {
    const byteLength = Layout.measure(build);
    try {
      return new SharedArrayBuffer(byteLength);
    } catch (cause) {
      const problem = `Cannot reserve ${byteLength} bytes of shared memory: ${messageOf(cause)}. Check "ulimit -v" and the sysctl vm.overcommit_memory.`;
      throw new ShardwireError('ERR_NO_RESOURCES', problem, { cause });
    }
  }

  words(count: number): Int32Array {
    const offset = this.advance(count * 4);
    return this.buffer ? new Int32Array(this.buffer, offset, count) : new Int32Array(0);
  }

  doubles(count: number): Float64Array {
    const offset = this.advance(count * 8);
    return this.buffer ? new Float64Array(this.buffer, offset, count) : new Float64Array(0);
  }

  private advance(byteLength: number): number {
    const offset = this.offset;
    this.offset += Math.ceil(byteLength / CACHE_LINE_BYTES) * CACHE_LINE_BYTES;
    return offset;
  }
}
