import { type Segment, Size } from '../../wire/segment.js';
import { Drop } from '../drops.js';

/** Whether `byteCount` bytes can be read as a segment's header, and are all of that segment. */
export function isWhole(segment: Segment, byteCount: number): boolean {
  return byteCount >= Size.Header && (byteCount & 7) === 0 && segment.length === byteCount;
}

/** Why a whole segment is not for the link with this identity, if it is not. */
export function mismatchOf(
  segment: Segment,
  tokenLow: number,
  tokenHigh: number,
  generation: number,
): Drop | undefined {
  if (!segment.hasToken(tokenLow, tokenHigh)) return Drop.WrongToken;
  return segment.generation === generation ? undefined : Drop.WrongGeneration;
}
