/**
 * The distance between two readings of the wrapping microsecond clock. Another thread may have read it a little
 * later than this one, so the order does not matter.
 */
export function elapsedUs(now: number, then: number): number {
  return Math.abs((now - then) | 0);
}
