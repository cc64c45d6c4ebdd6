// The state with which a channel in another thread goes on where this one stops. All of it can be cloned.
import type { Kind } from '../wire/fragment.js';
import type { Operation } from '../wire/one-sided.js';

export interface SenderHandover {
  readonly outstandingBytes: number;
  readonly staleOffers: number;
}

/** A message of which only the start has arrived. */
export interface PartialMessage {
  readonly messageBytes: number;
  readonly start: Uint8Array;
}

export interface StreamHandover {
  readonly id: number;
  readonly lastSent: boolean;
  readonly lastReceived: boolean;
  readonly resetSent: boolean;
  readonly wasReset: boolean;
  readonly announced: boolean;
  readonly needsEnd: boolean;
  readonly isDiscarding: boolean;
  readonly sender: SenderHandover;
  readonly partial: PartialMessage | undefined;
}

export interface OutboundHandover {
  readonly outstandingBytes: number;
  readonly controls: readonly { kind: Kind; subject: number; payload: ArrayBuffer | undefined }[];
}

/** A one-sided operation whose reply has yet to come. */
export interface OperationHandover {
  readonly id: number;
  readonly operation: Operation;
  readonly missingBytes: number;
  /** Under which the caller awaits it. Without one, nobody does. */
  readonly ticket: number | undefined;
}

export interface ChannelHandover {
  readonly nextOwnId: number;
  readonly nextPeerId: number;
  readonly latestFlushId: number;
  readonly hasUnconfirmed: boolean;
  readonly deliveryFailures: readonly { id: number; code: string; message: string }[];
  readonly streams: readonly StreamHandover[];
  readonly operations: readonly OperationHandover[];
  readonly outbound: OutboundHandover;
}
