import { checkInteger } from '../../base/checks.js';
import { checkDeadline, type Deadline } from '../../base/deadline.js';
import { invalidArgument, ShardwireError } from '../../base/errors.js';
import { Operation, WORD_BYTES } from '../../wire/one-sided.js';
import type { RemoteRegion } from '../api.js';
import { isLent, keepable } from '../lent-views.js';
import { bytesOfView } from '../payload.js';
import { accessDenied, type RegionAccess } from './access.js';

/** The connection's part in an operation. */
export interface OperationGate {
  /** Throws if the connection takes no new operations. */
  check(): void;
  /** Has a close wait for the operation. */
  track<T>(operation: Promise<T>): Promise<T>;
}

/** Weakly, since an access leads to its connection's handlers, which may hold the region. The connection holds mappings. */
const undisposed = new FinalizationRegistry<WeakRef<RegionAccess>>((access) => access.deref()?.close());

/** Checks each operation before it goes to the region, however that is reached. */
export class CheckedRegion implements RemoteRegion {
  readonly byteLength: number;
  readonly #access: RegionAccess;
  readonly #gate: OperationGate;
  #disposed = false;

  constructor(access: RegionAccess, gate: OperationGate) {
    this.byteLength = access.byteLength;
    this.#access = access;
    this.#gate = gate;
    undisposed.register(this, new WeakRef(access));
  }

  async put(offset: number, data: ArrayBufferView, options?: Deadline): Promise<void> {
    const bytes = bytesOfView('data', data);
    this.#check(offset, bytes.length, true, options);
    const pending = isWord(offset, bytes)
      ? this.#onWord(Operation.Store, offset, wordOf(bytes).getBigUint64(0, true), 0n, options)
      : this.#transfer(Operation.Put, offset, keepable(bytes), options);
    if (pending instanceof Promise) await pending;
  }

  async get(offset: number, into: ArrayBufferView, options?: Deadline): Promise<void> {
    const bytes = bytesOfView('into', into);
    if (isLent(bytes)) throw invalidArgument('into', 'your own memory, not a view that onView has lent', into);
    this.#check(offset, bytes.length, false, options);
    if (isWord(offset, bytes)) {
      const word = await this.#onWord(Operation.Load, offset, 0n, 0n, options);
      wordOf(bytesOfView('into', bytes)).setBigUint64(0, word, true);
      return;
    }
    const pending = this.#transfer(Operation.Get, offset, bytes, options);
    if (pending) await pending;
  }

  async fetchAdd(offset: number, value: bigint, options?: Deadline): Promise<bigint> {
    checkWord('value', value);
    this.#checkAtomic(offset, options);
    return this.#onWord(Operation.FetchAdd, offset, value, 0n, options);
  }

  async compareSwap(offset: number, expected: bigint, value: bigint, options?: Deadline): Promise<bigint> {
    checkWord('expected', expected);
    checkWord('value', value);
    this.#checkAtomic(offset, options);
    return this.#onWord(Operation.CompareSwap, offset, value, expected, options);
  }

  /** Operations under way go on. */
  [Symbol.dispose](): void {
    this.#disposed = true;
    this.#access.close();
  }

  #check(offset: number, length: number, writes: boolean, options: Deadline | undefined): void {
    checkInteger('offset', offset, 0, Number.MAX_SAFE_INTEGER);
    checkDeadline(options);
    if (this.#disposed) throw new ShardwireError('ERR_CLOSED', 'The remote region has been disposed.');
    this.#gate.check();
    if (offset + length > this.byteLength) {
      throw accessDenied(`${length} bytes at offset ${offset} go past its ${this.byteLength} bytes`);
    }
    if (writes && !this.#access.writable) throw accessDenied('it was exposed for reading only');
  }

  #checkAtomic(offset: number, options: Deadline | undefined): void {
    this.#check(offset, WORD_BYTES, true, options);
    if (offset % WORD_BYTES !== 0) throw invalidArgument('offset', 'a multiple of 8', offset);
  }

  #transfer(operation: Operation, offset: number, bytes: Uint8Array, options?: Deadline): Promise<void> | undefined {
    const pending = this.#access.transfer(operation, offset, bytes, options);
    return pending && this.#gate.track(pending);
  }

  #onWord(
    operation: Operation,
    offset: number,
    value: bigint,
    expected: bigint,
    options?: Deadline,
  ): Promise<bigint> | bigint {
    const result = this.#access.onWord(operation, offset, value, expected, options);
    return typeof result === 'bigint' ? result : this.#gate.track(result);
  }
}

/** One aligned word must not tear, so it goes as an atomic. */
function isWord(offset: number, bytes: Uint8Array): boolean {
  return bytes.length === WORD_BYTES && offset % WORD_BYTES === 0;
}

function wordOf({ buffer, byteOffset }: Uint8Array): DataView {
  return new DataView(buffer, byteOffset, WORD_BYTES);
}

/** A negative value stands for its two's complement, so that `fetchAdd` can subtract. */
function checkWord(name: string, value: unknown): void {
  if (typeof value === 'bigint' && (BigInt.asUintN(64, value) === value || BigInt.asIntN(64, value) === value)) return;
  throw invalidArgument(name, 'a bigint that fits 64 bits', value);
}
