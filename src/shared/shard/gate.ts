import { addon, checked } from '../native/addon.js';
import type { DutyCycle } from './duty-cycle.js';

/** For a new poller, `fd`, which becomes a closed gate. */
export function fitGate(fd: number, poller: number): number {
  checked(addon.addToPoller(fd, poller, 0, false), 'watch a poller');
  checked(addon.setGate(fd, poller, false), 'watch a poller');
  return fd;
}

/**
 * Lets a shard's poller wake one thread, or keeps it from that. Watching the poller itself only while driving would do,
 * but each time that begins the kernel walks all its sockets, which for thousands takes tens of milliseconds.
 */
export class Gate {
  private isOpen = false;

  constructor(
    readonly fd: number,
    private readonly poller: number,
    private readonly cycle: DutyCycle,
  ) {
    cycle.watch(fd);
  }

  /** Every turn calls it, so a change that fails is tried again. Meanwhile the worker's ticks run the rounds. */
  setOpen(isOpen: boolean): void {
    if (isOpen !== this.isOpen && addon.setGate(this.fd, this.poller, isOpen) === 0) this.isOpen = isOpen;
  }

  close(): void {
    this.cycle.unwatch(this.fd);
  }
}
