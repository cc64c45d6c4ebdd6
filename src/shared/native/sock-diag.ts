import { addon } from './addon.js';

interface SockDiag {
  /**
   * The uid that owns the other end of a TCP socket, as this user namespace names it. Else -errno: ENOENT if this
   * network namespace has no such socket or the kernel lacks tcp_diag, and ENOTCONN if either end has hung up.
   */
  tcpPeerUid(fd: number): number;
}

export const sockDiag = addon as unknown as SockDiag;
