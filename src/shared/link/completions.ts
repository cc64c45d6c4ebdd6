import type { FragmentId } from '../memory/pool.js';
import type { Kind } from '../wire/fragment.js';
import type { LinkId, LinkFailure } from './link.js';

/** What a queue tells its shard. */
export interface Completions {
  /** Whether `received` may be called once. */
  canReceive(link: LinkId): boolean;
  /** The pool is out of fragments to receive into. */
  starve(): void;
  /**
   * The payload lies at `offset` in the fragment's block. A pool fragment comes with a reference. False if it has
   * broken the protocol, which the queue then reports.
   */
  received(link: LinkId, kind: Kind, subject: number, fragment: FragmentId, offset: number, length: number): boolean;
  sent(link: LinkId, fragment: FragmentId): void;
  heard(link: LinkId): void;
  /** For a device on which all that leaves gets through in the end, or is asked for again: no pulse need follow. */
  spoke(link: LinkId): void;
  /** The peer has asked for a sign of life. */
  heartbeatDue(link: LinkId): void;
  acknowledged(link: LinkId, flushId: number): void;
  roomMade(link: LinkId): void;
  /** How much the path holds, for a device whose fragments stay in the pool until the peer has them. */
  onBdpEstimate(link: LinkId, byteCount: number): void;
  /** Detaches the link before it returns. */
  lost(link: LinkId, failure: LinkFailure): void;
}
