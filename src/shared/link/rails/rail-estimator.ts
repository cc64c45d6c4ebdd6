/** This many bytes are acknowledged at once. The ack for fewer may wait for a tick, so it gives no rate sample. */
export const PROMPT_ACK_BYTES = 16 * 1024;

/** A rail's window is what it delivers in two round trips plus this time, which bridges pauses of the threads. */
const QUEUE_MS = 20;
const MIN_WINDOW_BYTES = 32 * 1024;
const MIN_STRIPE_BYTES = 4 * 1024;
/** Fits the pool's middle size class. */
const MAX_STRIPE_BYTES = 64 * 1024 + 96;
const STRIPE_MS = 2;
/** The time constant of the rate's moving average. Only time under load counts. */
const RATE_DECAY_MS = 50;
const MIN_STALL_TIMEOUT_MS = 80;

/** Estimates one rail's delivery rate and round trip, and derives its window, stripe size and stall timeout. */
export class RailEstimator {
  /** Measured while the rail has no queue. */
  roundTripMs = 1;
  private hasRoundTrip = false;
  /** Exponentially decaying sums, whose ratio is the rate. They start at 2 MB/s. */
  private recentBytes = 2000;
  private recentMs = 1;

  get windowBytes(): number {
    return Math.max(this.bytesPerMs * (2 * this.roundTripMs + QUEUE_MS), MIN_WINDOW_BYTES);
  }

  /** The bandwidth-delay product, with a margin for pauses of the threads. */
  get bdpBytes(): number {
    return this.bytesPerMs * (this.roundTripMs + QUEUE_MS / 4);
  }

  /** Small on a slow rail, where a large stripe would hold up the bytes behind it. */
  get stripeBytes(): number {
    return Math.min(Math.max(this.bytesPerMs * STRIPE_MS, MIN_STRIPE_BYTES), MAX_STRIPE_BYTES) & ~7;
  }

  /** The bond's retransmission timeout: how long an ack may be overdue before the rail counts as stalled. */
  get stallTimeoutMs(): number {
    return MIN_STALL_TIMEOUT_MS + 4 * this.roundTripMs;
  }

  /** How long it takes until the last of that many bytes in flight is acknowledged. */
  delayMs(byteCount: number): number {
    return this.roundTripMs + Math.max(byteCount - PROMPT_ACK_BYTES, 0) / this.bytesPerMs;
  }

  /** The estimate rises slowly: one late sample is more likely a busy thread than a longer path. */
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
