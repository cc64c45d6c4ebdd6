/*
 * Keeps a process within "ulimit -v". V8 aborts when it cannot map a new thread's code range or grow a heap, so the
 * room is checked beforehand. A SharedArrayBuffer goes back only when it is collected, and nothing makes V8 hurry.
 */
import { readFileSync } from 'node:fs';
import { ShardwireError } from '../base/errors.js';
import { addon } from '../native/addon.js';

const MIB = 2 ** 20;

/** Throws unless that much is free, if need be after a collection. `what` completes the sentence "Cannot ...". */
export function requireAddressSpace(byteCount: number, what: string): void {
  collectIfShortOf(byteCount);
  const free = freeBytes();
  if (free >= byteCount) return;
  const [needed, left, limit] = [byteCount, Math.max(free, 0), addon.addressSpaceLimit()].map((bytes) =>
    Math.round(bytes / MIB),
  );
  throw new ShardwireError(
    'ERR_NO_RESOURCES',
    `Cannot ${what}: that needs ${needed} MiB of virtual memory, and ${left} of the process's ${limit} MiB are left. ` +
      'Raise the limit with "ulimit -v", or close engines and drop all references to their connections.',
  );
}

/** Frees the buffers that nothing refers to, unless that much is free anyway. */
export function collectIfShortOf(byteCount: number): void {
  if (freeBytes() < byteCount) collectGarbage();
}

/** Infinity without a limit, or where the kernel does not tell. */
function freeBytes(): number {
  const limit = addon.addressSpaceLimit();
  if (limit === Infinity) return limit;
  try {
    const used = /^VmSize:\s*(\d+) kB/m.exec(readFileSync('/proc/self/status', 'latin1'));
    return used ? limit - 1024 * Number(used[1]) : Infinity;
  } catch {
    return Infinity;
  }
}

/** V8 collects all that it can before it gives up on an ArrayBuffer, and none can be as large as the limit. */
function collectGarbage(): void {
  try {
    new ArrayBuffer(addon.addressSpaceLimit());
  } catch {
    // As intended.
  }
}
