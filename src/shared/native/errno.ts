// What the failure of a system call means for a link. Each function takes the call's result, which is -errno.
import { constants } from 'node:os';

const { ECONNRESET, ENOBUFS, ENOMEM, ENOTCONN, EPIPE } = constants.errno;
/** node:os does not list it. */
const ESHUTDOWN = 108;

/** The call has done nothing, and may succeed later. The addon itself repeats a call after EINTR. */
export function isShortage(result: number): boolean {
  return result === -ENOBUFS || result === -ENOMEM;
}

/** The connection is over, which reading it will show. */
export function isHangUp(result: number): boolean {
  return result === -EPIPE || result === -ECONNRESET || result === -ENOTCONN || result === -ESHUTDOWN;
}
