import { type LinkId, MAX_LINKS } from '../link/link.js';
import { addon, checked } from '../native/addon.js';

const MAX_EVENTS = 256;

/** A data socket's token is its link id, and a control socket's is that plus MAX_LINKS. */
export const TIMER_TOKEN = 2 * MAX_LINKS;

/** One thread's buffer of events from a shard's epoll descriptor. */
export class Poller {
  private readonly events = new Int32Array(2 * MAX_EVENTS);

  constructor(readonly fd: number) {}

  /** Returns the number of events. */
  poll(): number {
    return checked(addon.poll(this.fd, this.events), 'poll the sockets');
  }

  linkAt(index: number): LinkId {
    return this.events[2 * index];
  }

  /** A set of `PollFlag`. */
  flagsAt(index: number): number {
    return this.events[2 * index + 1];
  }

  hangUp(socket: number): void {
    addon.removeFromPoller(this.fd, socket);
    addon.shutdown(socket, true);
  }
}
