import { type LinkId, LinkFailure, MAX_LINKS, withErrno } from '../link/link.js';
import { IndexSet } from '../memory/index-set.js';
import type { Layout } from '../memory/layout.js';
import { addon, checked, PollFlag } from '../native/addon.js';
import { isHangUp } from '../native/errno.js';
import type { LinkSetup, QueueContext } from './device.js';

/** A NAT forgets a connection that carries nothing for some minutes. */
const PROBE_SECONDS = 60;

/** Duplicates the handshake's socket, to keep as the link's control socket. */
export function openControlSocket({ socket }: Pick<LinkSetup, 'socket'>): number {
  const controlSocket = checked(addon.duplicate(socket), 'keep the socket');
  addon.keepAlive(controlSocket, PROBE_SECONDS);
  return controlSocket;
}

/**
 * Detects hang-ups for a device that cannot, such as udp or verbs. Each link keeps the handshake's TCP socket as its
 * control socket: it carries no data, and the kernel closes it when the peer exits.
 */
export class ControlSockets {
  private readonly sockets: Int32Array;
  private readonly failing: IndexSet;
  /** The `LinkFailure` of each link in `failing`. */
  private readonly failures: Int32Array;

  constructor(
    layout: Layout,
    private readonly context: QueueContext,
    /** Whether all that the peer sent has been delivered. */
    private readonly isDrained: (link: LinkId) => boolean,
  ) {
    this.sockets = layout.words(MAX_LINKS);
    this.failing = new IndexSet(layout, MAX_LINKS);
    this.failures = layout.words(MAX_LINKS);
  }

  /** Returns -errno on failure. */
  attach(link: LinkId, socket: number): number {
    this.sockets[link] = socket;
    return addon.addToPoller(this.context.poller, socket, MAX_LINKS + link, false);
  }

  /** Does not shut the socket down: after a failed path test the handshake continues over it. */
  detach(link: LinkId): void {
    addon.removeFromPoller(this.context.poller, this.sockets[link]);
    this.failing.delete(link);
  }

  /** Call it once the peer has acknowledged everything. */
  finish(link: LinkId): void {
    const result = addon.shutdown(this.sockets[link], false);
    if (result < 0 && !isHangUp(result)) this.fail(link, withErrno(LinkFailure.CannotSend, result));
  }

  /** Reports the link as failed once it is drained. The first cause is kept. */
  fail(link: LinkId, failure: LinkFailure): void {
    if (!this.failing.has(link)) this.failures[link] = failure;
    this.failing.add(link);
  }

  /** For a control socket that has hung up. If that was a reset or a timeout, stops watching it and returns true. */
  ignoreIfBroken(link: LinkId): boolean {
    if (addon.receive(this.sockets[link], new Uint8Array(1), 0, 1) >= 0) return false;
    addon.removeFromPoller(this.context.poller, this.sockets[link]);
    return true;
  }

  /** For a poller token from MAX_LINKS up to twice that. */
  onEvent(token: number, flags: number): void {
    if (flags & PollFlag.HungUp) this.fail(token - MAX_LINKS, LinkFailure.HungUp);
  }

  /** Call it after reading the device. Returns how many links it has reported lost. */
  reportHangUps(): number {
    let count = 0;
    for (let position = this.failing.size - 1; position >= 0; position--) {
      const link = this.failing.at(position);
      if (!this.isDrained(link)) continue;
      addon.shutdown(this.sockets[link], true);
      this.context.completions.lost(link, this.failures[link]);
      count++;
    }
    return count;
  }
}
