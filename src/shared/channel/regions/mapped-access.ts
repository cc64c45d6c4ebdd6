import { type Deadline, watchDeadline } from '../../base/deadline.js';
import { ShardwireError } from '../../base/errors.js';
import { nextTurn } from '../../base/timers.js';
import type { MappedGrant } from '../../link/peer-memory.js';
import { copyBytes } from '../../memory/block.js';
import { applyToWord, Operation, WORD_BYTES } from '../../wire/one-sided.js';
import { bufferChanged } from '../payload.js';
import { accessDenied, type RegionAccess } from './access.js';

/** What is copied before the event loop gets a turn. */
const SLICE_BYTES = 4 * 1024 * 1024;

/** A region that is mapped here. Operations are plain copies and atomics, inside the exposure's guard. */
export class MappedAccess implements RegionAccess {
  readonly byteLength: number;
  readonly writable: boolean;
  private readonly bytes: Uint8Array;
  private readonly quads: BigUint64Array;
  /** This object itself, until it is closed, and each long transfer. */
  private users = 1;
  private isClosed = false;
  private failure: Error | undefined = undefined;

  constructor(
    private readonly grant: MappedGrant,
    private readonly onUnmapped: (access: MappedAccess) => void,
  ) {
    this.byteLength = grant.buffer.byteLength;
    this.writable = grant.writable;
    this.bytes = new Uint8Array(grant.buffer);
    this.quads = new BigUint64Array(grant.buffer, 0, Math.floor(this.byteLength / WORD_BYTES));
  }

  transfer(operation: Operation, offset: number, bytes: Uint8Array, deadline?: Deadline): Promise<void> | undefined {
    this.enter();
    if (bytes.length > SLICE_BYTES) return this.transferInSlices(operation, offset, bytes, deadline);
    this.copy(operation, offset, bytes, 0, bytes.length);
    this.leave();
    return undefined;
  }

  onWord(operation: Operation, offset: number, value: bigint, expected: bigint): bigint {
    this.enter();
    const earlier = applyToWord(this.quads, offset / WORD_BYTES, operation, value, expected);
    this.leave();
    return earlier;
  }

  /** With a cause, transfers under way stop too. */
  close(cause?: Error): void {
    const wasOpen = !this.isClosed;
    this.isClosed = true;
    this.failure ??= cause;
    if (wasOpen) this.release();
  }

  private enter(): void {
    if (this.isClosed) throw this.failure ?? new ShardwireError('ERR_CLOSED', 'The remote region has been disposed.');
    if (!this.grant.enter()) throw accessDenied('it has been revoked');
  }

  private leave(): void {
    if (!this.grant.leave()) throw cutOff();
  }

  private async transferInSlices(
    operation: Operation,
    offset: number,
    bytes: Uint8Array,
    deadline?: Deadline,
  ): Promise<void> {
    const { length } = bytes;
    const expiries: Error[] = [];
    const stopWatching = watchDeadline(
      deadline,
      () => 'a copy to or from a region',
      (error) => expiries.push(error),
    );
    this.users++;
    let wasCurrent: boolean;
    try {
      for (let done = 0; done < length; done += SLICE_BYTES) {
        if (done > 0) await nextTurn();
        const failure = this.failure ?? expiries.at(0);
        if (failure) throw failure;
        if (bytes.length !== length) throw bufferChanged();
        if (!this.grant.isCurrent()) throw cutOff();
        this.copy(operation, offset, bytes, done, Math.min(SLICE_BYTES, length - done));
      }
    } finally {
      stopWatching();
      // Unlike a load of the guard, this cannot overtake the copy.
      wasCurrent = this.grant.leave();
      this.release();
    }
    if (!wasCurrent) throw cutOff();
  }

  private copy(operation: Operation, offset: number, bytes: Uint8Array, from: number, length: number): void {
    if (operation === Operation.Put) copyBytes(this.bytes, offset + from, bytes, from, length);
    else copyBytes(bytes, from, this.bytes, offset + from, length);
  }

  private release(): void {
    if (--this.users > 0) return;
    this.grant.unmap();
    this.onUnmapped(this);
  }
}

/** An owner that stops waiting for operations may free the region under them. */
function cutOff(): ShardwireError {
  return accessDenied('it was revoked before the operation could finish');
}
