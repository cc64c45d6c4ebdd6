import type { ShardwireError } from '../base/errors.js';
import type { PeerMemory } from '../link/peer-memory.js';
import type { Traffic } from './api.js';
import type { InboundCredit } from './inbound-credit.js';
import type { Marks } from './marks.js';
import type { Outbound } from './outbound.js';
import type { Pulls } from './pull.js';

export interface Limits {
  readonly maxMessageBytes: number;
  readonly maxQueuedBytes: number;
}

/** What the streams of one connection have in common. */
export interface ChannelContext {
  readonly limits: Limits;
  readonly traffic: Traffic;
  readonly outbound: Outbound;
  readonly marks: Marks;
  readonly credit: InboundCredit;
  readonly pulls: Pulls;
  readonly peerMemory: PeerMemory | undefined;
  /** Fails the whole connection. */
  fail(cause: ShardwireError): void;
}

/** What the two halves of a stream tell it. */
export interface StreamEvents {
  /** The sender's End has gone out behind all its messages. */
  onEndSent(): void;
  /** A half cannot go on. */
  abandon(cause: ShardwireError): void;
}

export function noTraffic(): Traffic {
  return { messagesSent: 0, messagesReceived: 0, bytesSent: 0, bytesReceived: 0 };
}
