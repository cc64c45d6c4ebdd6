/** From this much up a receipt comes at once. For less it may come a tick later, and says nothing of speed. */
export const PROMPT_ACK_BYTES = 16 * 1024;

/** A rail may hold what it delivers in this time, beyond two round trips. It bridges pauses of the threads. */
const QUEUE_MS = 20;
const MIN_WINDOW_BYTES = 32 * 1024;
const MIN_STRIPE_BYTES = 4 * 1024;
/** It fits the pool's middle size. */
const MAX_STRIPE_BYTES = 64 * 1024 + 96;
const STRIPE_MS = 2;
/** How far back the rate looks, in time under load. */
const RATE_DECAY_MS = 50;
const MIN_STALL_TIMEOUT_MS = 80;

/** What one rail has been seen to deliver, and what follows from that. */
export class RailEstimator {
  /** Of an empty rail. */
  roundTripMs = 1;
  private hasRoundTrip = false;
  /** Sums that fade, and start as a modest guess. */
  private recentBytes = 2000;
  private recentMs = 1;

  get windowBytes(): number {
    return Math.max(this.bytesPerMs * (2 * this.roundTripMs + QUEUE_MS), MIN_WINDOW_BYTES);
  }

  /** What is under way when nothing queues. */
  get bdpBytes(): number {
    return this.bytesPerMs * (this.roundTripMs + QUEUE_MS / 4);
  }

  /** Short on a slow rail, where the bytes behind a long one would wait for it. */
  get stripeBytes(): number {
    return Math.min(Math.max(this.bytesPerMs * STRIPE_MS, MIN_STRIPE_BYTES), MAX_STRIPE_BYTES) & ~7;
  }

  /** How long it may go without a receipt that is due. */
  get stallTimeoutMs(): number {
    return MIN_STALL_TIMEOUT_MS + 4 * this.roundTripMs;
  }

  /** How long until the last of that many bytes in flight has been confirmed. */
  delayMs(byteCount: number): number {
    return this.roundTripMs + Math.max(byteCount - PROMPT_ACK_BYTES, 0) / this.bytesPerMs;
  }

  /** One slow answer is more likely a busy thread than a longer way. */
  onRoundTrip(sampleMs: number): void {
    const maxMs = this.hasRoundTrip ? 1.25 * this.roundTripMs + 0.01 : Infinity;
    this.roundTripMs = Math.min(sampleMs, maxMs);
    this.hasRoundTrip = true;
  }

  onDelivered(byteCount: number, tookMs: number): void {
    const kept = Math.exp(-tookMs / RATE_DECAY_MS);
    this.recentBytes = kept * this.recentBytes + byteCount;
    this.recentMs = kept * this.recentMs + tookMs;
  }

  private get bytesPerMs(): number {
    return this.recentBytes / this.recentMs;
  }
}
