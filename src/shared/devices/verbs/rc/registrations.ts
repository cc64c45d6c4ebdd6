import { type FragmentId, type FragmentPool, LARGE_FRAGMENT_BYTES } from '../../../memory/pool.js';
import { verbs } from '../../../native/verbs.js';
import type { VerbsInfo } from '../hca-context.js';

/** Registers a large pool fragment on first use, and returns its address. 0 for a smaller one, or past the limit. */
export function registrationOf(
  { handle, maxRegistrations }: VerbsInfo,
  pool: FragmentPool,
  fragment: FragmentId,
): number {
  if (pool.capacityOf(fragment) !== LARGE_FRAGMENT_BYTES) return 0;
  return verbs().registerFragment(handle, pool.bytes, pool.offsetOf(fragment), LARGE_FRAGMENT_BYTES, maxRegistrations);
}
