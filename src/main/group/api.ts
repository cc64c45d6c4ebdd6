import type { Deadline } from '../../shared/base/deadline.js';
import type { Data } from '../../shared/channel/api.js';
import type { Connection } from '../api.js';

/** Tagged messages to and from ranks, which are connected on first use. Order holds between two ranks for one tag. */
export interface Ranks extends AsyncDisposable {
  /** How many ranks can be addressed, numbered from 0. After `accept` or `connect`, they are the other job's. */
  readonly size: number;
  /**
   * Sends a tagged message. Completes without waiting for a matching `receive`, as long as the receiver's credit lasts.
   * Leave `data` alone until then. A tag is an integer from 0 to 4,294,967,295.
   */
  send(rank: number, tag: number, data: Data, options?: Deadline): Promise<void>;
  /** Resolves with the oldest matching message. Leave out `from` or `tag` to match any. */
  receive(match?: { from?: number; tag?: number } & Deadline): Promise<TaggedMessage>;
  /** Delivers what this rank has sent, and leaves. The others go on. Default deadline 30 s. */
  close(options?: Deadline): Promise<void>;
}

/** The result of `receive`. */
export interface TaggedMessage {
  /** The sender's rank. */
  from: number;
  /** The tag that it was sent with. */
  tag: number;
  /** The payload, which you may keep. */
  data: Buffer;
}

/**
 * The processes of one job, like an MPI communicator. When a rank is lost, every pending and later call on every rank
 * rejects with ERR_PEER_LOST and that `rank`. All ranks call the collectives in the same order. One whose deadline
 * passes still counts as called.
 */
export interface Group extends Ranks {
  /** This process's rank, from 0 to `size` - 1. */
  readonly rank: number;
  /** A connection for your own streams and regions; both ranks get the same one. After it closes, you get a new one. */
  peer(rank: number, options?: Deadline): Promise<Connection>;
  /** A collective that resolves once every rank has called it. */
  barrier(options?: Deadline): Promise<void>;
  /** A collective that resolves on every rank with the root's `data`. Other ranks' `data` is ignored. */
  broadcast(root: number, data?: Data, options?: Deadline): Promise<Buffer>;
  /** A collective that resolves on every rank with all ranks' `data`, indexed by rank. */
  allGather(data: Data, options?: Deadline): Promise<Buffer[]>;
  /** A collective that returns a port name, as MPI_Open_port does. Another job passes it to `connect`. */
  openPort(options?: Deadline): Promise<string>;
  /** A collective that waits for another job to `connect`, and returns its ranks. Only rank 0's `portName` is used. */
  accept(portName: string, options?: Deadline): Promise<Ranks>;
  /**
   * A collective that connects to the job that opened `portName`, and returns its ranks. Only rank 0's name is used.
   */
  connect(portName: string, options?: Deadline): Promise<Ranks>;
}
