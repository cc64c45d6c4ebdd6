import type { Deadline } from '../../base/deadline.js';
import { ShardwireError } from '../../base/errors.js';
import type { Operation } from '../../wire/one-sided.js';

/** One way to reach a peer's region. Its arguments have been checked. */
export interface RegionAccess {
  readonly byteLength: number;
  readonly writable: boolean;
  /** A Put or a Get. Undefined if it is done already. */
  transfer(operation: Operation, offset: number, bytes: Uint8Array, deadline?: Deadline): Promise<void> | undefined;
  onWord(
    operation: Operation,
    offset: number,
    value: bigint,
    expected: bigint,
    deadline?: Deadline,
  ): Promise<bigint> | bigint;
  close(): void;
}

export function accessDenied(
  why = 'its key is unknown, was revoked, or belongs to another connection',
): ShardwireError {
  return new ShardwireError('ERR_ACCESS', `Cannot access the region: ${why}.`);
}
