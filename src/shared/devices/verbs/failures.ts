import { constants } from 'node:os';
import { ShardwireError } from '../../base/errors.js';
import { LinkFailure, withErrno } from '../../link/link.js';
import { errorName, systemError } from '../../native/addon.js';
import { type Made, verbs } from '../../native/verbs.js';

/**
 * Unwraps a verbs call's result, or throws its error. `where` names the adapter's port, and `lockedBytes` is what the
 * call needs to pin, if known.
 */
export async function orThrow<T extends object>(
  pending: Made<T> | Awaited<Made<T>>,
  where: string,
  lockedBytes?: number,
): Promise<T> {
  const result = await pending;
  if (!('failed' in result)) return result;
  const what = `${result.failed}${where && ` on ${where}`}`;
  const limit = verbs().lockedMemoryLimit();
  // A limit of 0 gives EPERM.
  if (
    limit < 2 ** 40 &&
    (result.errno === constants.errno.ENOMEM || (limit === 0 && result.errno === constants.errno.EPERM))
  ) {
    const need = lockedBytes ? `it takes ${Math.ceil(lockedBytes / 1024)} KiB, and ` : '';
    const advice = `the locked-memory limit is ${limit / 1024} KiB. Raise it with "ulimit -l"`;
    throw new ShardwireError('ERR_NO_RESOURCES', `Cannot ${what}: ${need}${advice}.`);
  }
  throw systemError('ERR_UNSUPPORTED', what, errorName(-result.errno));
}

/** Causes of a link failure other than a work completion's status. They are numbered above every status. */
export const enum Fault {
  PortDown = 64,
  Renumbered,
  PairBroken,
  AdapterBroken,
  PostRefused,
}

const EXPLANATIONS: Record<number, string | undefined> = {
  1: 'a message was longer than its buffer (LOC_LEN_ERR)',
  2: 'the adapter could not send (LOC_QP_OP_ERR)',
  5: 'the queue pair has failed (WR_FLUSH_ERR)',
  6: 'the adapter could not open a memory window (MW_BIND_ERR)',
  9: 'the peer refused a request as invalid (REM_INV_REQ_ERR)',
  10: 'the peer refused access to memory that it had offered (REM_ACCESS_ERR)',
  11: 'the peer could not carry out a request (REM_OP_ERR)',
  12: "the peer's adapter does not answer (RETRY_EXC_ERR)",
  13: 'the peer has no buffer to receive into (RNR_RETRY_EXC_ERR)',
  [Fault.PortDown]: 'the port has gone down (PORT_ERR)',
  [Fault.Renumbered]: 'the port has been given another LID (LID_CHANGE)',
  [Fault.PairBroken]: 'the adapter has stopped the queue pair, as after a request of the peer that it could not allow',
  [Fault.AdapterBroken]: 'the adapter or one of its queues has failed',
  [Fault.PostRefused]: 'the adapter refused a work request',
};

/** `result` is -errno, if a call has failed. */
export function failureOf(statusOrFault: number, result = 0): LinkFailure {
  return withErrno(LinkFailure.Device + statusOrFault, result);
}

export function explainFailure(detail: number): string {
  return EXPLANATIONS[detail] ?? `a work request ended with the status ${detail}`;
}
