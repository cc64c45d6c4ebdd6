import { ShardwireError } from '../base/errors.js';
import type { Limits } from '../channel/context.js';
import type { DeliveryReport } from '../channel/delivery-failures.js';
import { Layout } from '../memory/layout.js';
import type { CloseKind } from '../wire/abort.js';
import { decodeError, encodeError } from './notes.js';

/** All that a thread needs to join a shared connection. It can be cloned. */
export interface Invitation {
  readonly room: number;
  readonly stateBuffer: SharedArrayBuffer;
  readonly limits: Limits;
  readonly isConnectingSide: boolean;
  readonly deviceKind: string;
}

const CAUSE_BYTES = 1024;

const enum Word {
  Ready,
  OpenStreams,
  /** Whose account of the end holds: see `Witness`. */
  Witness,
  /** One more than the CloseKind, once the application has closed. */
  OwnClose,
  LossRecorded,
  LossReported,
  Count,
}

/** The engine thread and the hub may both see the connection end, and each has a place of its own to say how. */
export const enum Witness {
  Engine = 1,
  Hub,
}

/** Written by the hub alone, and only for `stats`. */
export const enum Count {
  MessagesReceived,
  BytesReceived,
  BytesPulled,
  LinkBytesSent,
  CreditStalls,
  Width,
}

/** What the threads of a shared connection have in common, besides its mailroom. */
export class SharedState implements DeliveryReport {
  readonly counts: Float64Array;
  private readonly words: Int32Array;
  private readonly nextId: BigInt64Array;
  /** By witness: a length, 0 after a clean close, and then the encoded cause. */
  private readonly causes: Int32Array[];
  /** Laid out as a cause. */
  private readonly loss: Int32Array;

  static createBuffer(): SharedArrayBuffer {
    return Layout.allocate((layout) => new SharedState(layout));
  }

  constructor(layout: Layout) {
    this.counts = layout.doubles(Count.Width);
    const nextId = layout.words(2);
    this.nextId = new BigInt64Array(nextId.buffer, nextId.byteOffset, nextId.length / 2);
    this.words = layout.words(Word.Count);
    this.causes = [Witness.Engine, Witness.Hub].map(() => layout.words(1 + CAUSE_BYTES / 4));
    this.loss = layout.words(1 + CAUSE_BYTES / 4);
  }

  /** The engine thread has moved its streams into the mailroom, so others may use them. */
  becomeReady(nextStreamId: number, openStreams: number): void {
    Atomics.store(this.nextId, 0, BigInt(nextStreamId));
    Atomics.store(this.words, Word.OpenStreams, openStreams);
    Atomics.store(this.words, Word.Ready, 1);
    Atomics.notify(this.words, Word.Ready);
  }

  awaitReady(timeoutMs: number): boolean {
    return Atomics.wait(this.words, Word.Ready, 0, timeoutMs) !== 'timed-out';
  }

  /** Returns the count before. */
  countOpenStream(change: 1 | -1): number {
    return Atomics.add(this.words, Word.OpenStreams, change);
  }

  takeStreamId(): number {
    return Number(Atomics.add(this.nextId, 0, 2n));
  }

  /** The first to call it is believed. */
  recordOutcome(witness: Witness, cause: ShardwireError | undefined): void {
    if (Atomics.load(this.words, Word.Witness) !== 0) return;
    writeCause(this.causes[witness - 1], cause);
    Atomics.compareExchange(this.words, Word.Witness, 0, witness);
  }

  /** For a connection that is over. Undefined if its close was clean. */
  get outcome(): ShardwireError | undefined {
    const witness = Atomics.load(this.words, Word.Witness);
    if (witness === 0) return new ShardwireError('ERR_CLOSED', "The thread of the connection's engine has exited.");
    return readCause(this.causes[witness - 1]);
  }

  get ownClose(): CloseKind | undefined {
    const word = Atomics.load(this.words, Word.OwnClose);
    return word === 0 ? undefined : word - 1;
  }

  /** The first call's kind holds. */
  requestClose(kind: CloseKind): void {
    Atomics.compareExchange(this.words, Word.OwnClose, 0, kind + 1);
  }

  /** For the hub as it ends, and after it for the engine thread, in case there was none or it has died. */
  recordLoss(loss: ShardwireError | undefined): void {
    if (Atomics.load(this.words, Word.LossRecorded) === 1) return;
    writeCause(this.loss, loss);
    Atomics.store(this.words, Word.LossRecorded, 1);
  }

  get unreported(): ShardwireError | undefined {
    return Atomics.load(this.words, Word.LossReported) === 1 ? undefined : readCause(this.loss);
  }

  clear(): void {
    Atomics.store(this.words, Word.LossReported, 1);
  }
}

function writeCause(place: Int32Array, cause: ShardwireError | undefined): void {
  const encoded = cause ? encodeError(cause).subarray(0, CAUSE_BYTES) : [];
  place[0] = encoded.length;
  new Uint8Array(place.buffer, place.byteOffset + 4).set(encoded);
}

function readCause(place: Int32Array): ShardwireError | undefined {
  return place[0] === 0 ? undefined : decodeError(new Uint8Array(place.buffer, place.byteOffset + 4, place[0]));
}
