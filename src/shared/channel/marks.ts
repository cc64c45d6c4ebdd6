import { protocolError } from '../base/errors.js';
import { Kind } from '../wire/fragment.js';
import type { Outbound } from './outbound.js';

/** Tells when the peer's shard holds all that was sent before a given moment. */
export class Marks {
  /** In the order of their marks, which wrap as 32-bit integers. */
  private readonly waiting = new Map<number, () => void>();
  private latest = 0;
  private allHeld = false;

  constructor(private readonly outbound: Outbound) {}

  whenHeld(callback: () => void): void {
    if (this.allHeld) return callback();
    this.latest = (this.latest + 1) | 0;
    this.waiting.set(this.latest, callback);
    this.outbound.sendControl(Kind.Mark, this.latest >>> 0);
  }

  acknowledge(acknowledged: number): void {
    if (((acknowledged - this.latest) | 0) > 0) throw protocolError('it acknowledged a mark that was never sent');
    for (const [mark, callback] of this.waiting) {
      if (((mark - acknowledged) | 0) > 0) break;
      this.waiting.delete(mark);
      callback();
    }
  }

  /** After a clean close everything is held, without asking. */
  acknowledgeAll(): void {
    this.allHeld = true;
    this.acknowledge(this.latest);
  }
}
