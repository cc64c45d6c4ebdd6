import type { Timeouts } from '../../link/heartbeat.js';
import type { LinkId, LinkFailure, PathMetrics } from '../../link/link.js';
import type { FragmentPool } from '../../memory/pool.js';

/** Added to the mark in a Heartbeat's subject: the peer is to answer with a Heartbeat at once. */
export const HEARTBEAT_ASKS = 2 ** 32;

/** Where a `SocketReceiver` reads. A result that is negative is -errno. */
export interface ByteSource {
  /** Whether a read that brings less than it had room for has emptied the socket. */
  readonly shortReadEmpties: boolean;
  /** The bytes of whole fragments, one after the other. 0 after the peer's last. */
  receive(socket: number, bytes: Uint8Array, at: number, length: number): number;
  /** The socket counts as readable once it holds that much. */
  wakeAt?(socket: number, byteCount: number): number;
  /** Why there are no more, if that may be other than a hang-up. */
  failureOf?(link: LinkId): LinkFailure;
  /** False for a fragment that is not to be reported. */
  admits?(link: LinkId, pool: FragmentPool, at: number): boolean;
}

/** How a kernel's reliable protocol carries fragments. */
export interface SocketProtocol extends ByteSource {
  /** Whether a send that takes less than it was given has filled the socket, so that an event will follow. */
  readonly shortWriteFills: boolean;
  /**
   * `spans` holds each fragment's offset and size, less the `sentBytes` of the first that earlier calls have returned.
   * Returns how many more count as sent, or -errno if nothing has left.
   */
  send(socket: number, pool: FragmentPool, spans: Int32Array, count: number, sentBytes: number): number;
  /** A shallow socket takes little more than it can send at once. */
  limitUnsent?(socket: number, isLimited: boolean): void;
  /** The peer gets what has been sent, and then the end. */
  shutdown(socket: number, bothWays: boolean): number;
  metricsOf(socket: number): PathMetrics | undefined;
  attach?(link: LinkId, socket: number, timeouts: Timeouts): void;
}
