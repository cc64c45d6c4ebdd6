import type { ShardwireError } from '../base/errors.js';
import type { Block } from '../memory/block.js';
import type { Kind } from '../wire/fragment.js';
import type { PeerMemory } from './peer-memory.js';

/** Room for one fragment, header first, that the sender writes in place. Valid until the commit. */
export class Claim {
  constructor(
    public block: Block,
    /** Whether appending to it takes a fence of the sender's own: see `tryGrow`. */
    public fences: boolean,
    public offset = 0,
    public payloadCapacity = 0,
  ) {}
}

export const enum Commit {
  /** Leaves before this call returns, if it can. */
  Urgent,
  /** May wait until this thread's event loop turn ends, to leave in a batch. */
  Batched,
  /** As Batched, but it may end within a record. */
  Partial,
  /** The sender goes on appending to it, and then calls `sealed`. */
  Open,
  /** As Batched, but carries no message. */
  Control,
}

/** The payload of a Data fragment that several links send. Those with memory in common need only one copy. */
export interface SharedSlice {
  readonly byteCount: number;
  /** Where its copies are, by whose memory that is. */
  readonly copies: Map<object, number>;
  /** These run when every link has had it. */
  readonly cleanUps: (() => void)[];
  copyTo(target: Block, at: number): void;
}

/** The sending side of a link, for one thread. When it has no room, `onRoom` always follows. */
export interface TxQueue {
  /**
   * The claim has up to `wishBytes` of capacity, and less than `payloadBytes` only when memory is short.
   * An open fragment must have been sealed first. A queue may keep room for what `isControl`.
   */
  claim(payloadBytes: number, wishBytes: number, isControl?: boolean): Claim | undefined;
  hasRoom(payloadBytes: number): boolean;
  /** What has been committed leaves even if this thread then blocks, unless the link is on node:net. */
  commit(payloadBytes: number, how: Commit): void;
  sealed(payloadBytes: number): void;
  /** In place of a claim and its commit. False if it has to go that way after all. */
  sendShared?(streamId: number, slice: SharedSlice): boolean;
}

/** What a thread sends through: a link, or its lane to the thread that has the link. */
export interface TxTransport extends TxQueue {
  readonly peerMemory: PeerMemory | undefined;
  /** How many fragments of other streams may arrive ahead of one that was sent before them. */
  readonly maxOvertaking: number;
  /** Asks for one `onTurnEnd`, once the code now running and its promises have finished. */
  requestTurnEnd(): void;
}

/** Carries fragments to the peer, reliably and in order within each stream. A channel sees nothing else of its link. */
export interface Transport extends TxTransport {
  listener: TransportListener;
  /** Sends what has been committed and hangs up. `onLost` follows when the peer has too. */
  finish(): void;
  /** Hangs up at once. The listener gets no further calls. Resolves when everything is freed. */
  drop(): Promise<void>;
}

/** If a method throws, `onLost` is called with the error. */
export interface TransportListener {
  /** The payload is valid until this returns. Returns how many messages it completed. */
  onFragment(kind: Kind, subject: number, block: Block, offset: number, length: number): number;
  onRoom(): void;
  /** The peer's shard holds everything up to the flush request with this id. */
  onAcknowledged(flushId: number): void;
  onTurnEnd(): void;
  onLost(cause: ShardwireError): void;
}

const ignore = (): void => undefined;

/** Of a link that has none yet, or has been dropped. */
export const NO_LISTENER: TransportListener = {
  onFragment: () => 0,
  onRoom: ignore,
  onAcknowledged: ignore,
  onTurnEnd: ignore,
  onLost: ignore,
};
