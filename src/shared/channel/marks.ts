import { type Deadline, Waiters } from '../base/deadline.js';
import { protocolError } from '../base/errors.js';
import { Kind } from '../wire/fragment.js';
import type { Outbound } from './outbound.js';

type Callback = (failure: Error | undefined) => void;

/** Tells when the peer's shard holds all that was sent before a given moment. */
export class Marks {
  /** In the order of their marks, which wrap as 32-bit integers. */
  private readonly waiting = new Map<number, Callback>();
  private latest = 0;
  private outcome: { readonly cause: Error | undefined } | undefined = undefined;
  private successor: (() => Promise<void>) | undefined = undefined;

  constructor(private readonly outbound: Outbound) {}

  whenHeld(callback: Callback): void {
    if (this.outcome) return callback(this.outcome.cause);
    if (this.successor) return void this.successor().then(() => callback(undefined), callback);
    this.latest = (this.latest + 1) | 0;
    this.waiting.set(this.latest, callback);
    this.outbound.sendControl(Kind.Mark, this.latest >>> 0);
  }

  held(deadline?: Deadline): Promise<void> {
    const waiters = new Waiters();
    const held = waiters.wait(deadline, () => "an answer from the peer's shard");
    this.whenHeld((failure) => waiters.settle(failure));
    return held;
  }

  /** From now on `successor` is asked, also for those who wait. Returns the last mark sent. */
  handOver(successor: () => Promise<void>): number {
    this.successor = successor;
    for (const callback of this.waiting.values()) this.whenHeld(callback);
    this.waiting.clear();
    return this.latest;
  }

  takeOver(latest: number): void {
    this.latest = latest;
  }

  acknowledge(acknowledged: number): void {
    if (((acknowledged - this.latest) | 0) > 0) throw protocolError('it acknowledged a mark that was never sent');
    for (const [mark, callback] of this.waiting) {
      if (((mark - acknowledged) | 0) > 0) break;
      this.waiting.delete(mark);
      callback(undefined);
    }
  }

  /** The connection is over. Without a cause its close was clean, and so everything is held. */
  finish(cause: Error | undefined): void {
    this.outcome = { cause };
    for (const callback of this.waiting.values()) callback(cause);
    this.waiting.clear();
  }
}
