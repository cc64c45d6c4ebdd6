import type { Deadline } from '../../shared/base/deadline.js';
import type { Data } from '../../shared/channel/api.js';
import type { Connection } from '../api.js';

/** Tagged messages to and from ranks, connected on first use. Order holds between two ranks for one tag. */
export interface Ranks extends AsyncDisposable {
  readonly size: number;
  /**
   * Completes without waiting for a matching `receive`, as long as the receiver's credit lasts. Leave `data` alone
   * until then. A tag is an integer from 0 to 4,294,967,295.
   */
  send(rank: number, tag: number, data: Data, options?: Deadline): Promise<void>;
  /** Leave out `from` or `tag` to match any. */
  receive(match?: { from?: number; tag?: number } & Deadline): Promise<TaggedMessage>;
  /** Delivers what this rank has sent, and leaves. The others go on. Default deadline 30 s. */
  close(options?: Deadline): Promise<void>;
}

export interface TaggedMessage {
  from: number;
  tag: number;
  data: Buffer;
}

/**
 * When a rank is lost, every pending and later call on every rank rejects with ERR_PEER_LOST and that `rank`.
 * All ranks call the collectives in the same order. One whose deadline passes still counts as called.
 */
export interface Group extends Ranks {
  readonly rank: number;
  /** A connection for your own streams and regions; both ranks get the same one. Once closed, it is made anew. */
  peer(rank: number, options?: Deadline): Promise<Connection>;
  barrier(options?: Deadline): Promise<void>;
  /** Only the root's `data` counts. */
  broadcast(root: number, data?: Data, options?: Deadline): Promise<Buffer>;
  allGather(data: Data, options?: Deadline): Promise<Buffer[]>;
  /** Two separately launched groups meet by a port name. All ranks call these; rank 0's name counts. */
  openPort(options?: Deadline): Promise<string>;
  accept(portName: string, options?: Deadline): Promise<Ranks>;
  connect(portName: string, options?: Deadline): Promise<Ranks>;
}
