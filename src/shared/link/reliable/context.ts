import type { FragmentId, FragmentPool } from '../../memory/pool.js';
import type { Segment } from '../../wire/segment.js';
import type { Completions } from '../completions.js';
import type { Drops } from '../drops.js';
import type { LinkId } from '../link.js';
import type { Batch } from './batch.js';

/** An unreliable device, as the reliable links see it. */
export interface DatagramDevice {
  /** Returns how many trains it took, or lost. The others are offered again a little later. */
  send(link: LinkId, batch: Batch): number;
  /** The most that this side's own interface lets through. */
  maxSegmentBytes(link: LinkId): number;
  /** False while a posted fragment is still open. */
  isSealed(link: LinkId, fragment: FragmentId): boolean;
  /** For a device that follows its peers: a whole segment of the link's, with one of `Flag.Path`. False if it is unsound. */
  takePathSegment?(link: LinkId, segment: Segment, at: number): boolean;
  /** After `finish`, once the peer holds everything. */
  finished(link: LinkId): void;
}

/** All that the reliable links touch outside themselves. */
export interface ReliableContext {
  readonly pool: FragmentPool;
  /** The tag of the fragments that they receive into. */
  readonly owner: number;
  readonly completions: Completions;
  readonly drops: Drops;
}
