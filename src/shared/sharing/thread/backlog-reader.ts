import { markAsUntransferable } from '../../base/untransferable.js';
import type { Backlog, Outcome } from '../../channel/backlog.js';
import { Chunk } from '../../channel/payload.js';
import { RingReader } from '../../memory/byte-ring.js';
import type { StreamState } from '../stream-state.js';

/** The hub hears of less only at the end of the turn. */
const REPORT_BYTES = 512 * 1024;

export interface BacklogEvents {
  /** The hub should look at how far the stream has been read, and whether more is wanted. */
  onRead(isUrgent: boolean): void;
  /** Another thread has dropped the messages. */
  onDropped(): void;
  onSettled(outcome: Outcome | undefined): void;
}

/**
 * A thread's side of a backlog in shared memory. Messages stay there until they are delivered, and the ring says how far
 * that has got. So whenever the receiver role passes to another thread, nothing is lost or repeated.
 */
export class BacklogReader implements Backlog {
  private readonly ring: RingReader;
  private chunk: Chunk | undefined = undefined;
  private hasRole = false;
  private isWaiting = false;
  /** This thread reads no more of it. */
  private isCleared = false;
  private unreportedBytes = 0;

  constructor(
    private readonly state: StreamState,
    private readonly lane: { readonly id: number; readonly address: number },
    private readonly events: BacklogEvents,
  ) {
    this.ring = new RingReader(state.backlog);
  }

  /** Messages that were dropped count until this thread's receiver has heard of that, or it could end cleanly. */
  get isEmpty(): boolean {
    return this.isCleared || (this.ring.isEmpty && !this.state.isDropped);
  }

  peek(): Chunk | undefined {
    const { ring, state } = this;
    if (!this.hasRole) return undefined;
    if (state.isDropped) {
      this.events.onDropped();
      return undefined;
    }
    if (!ring.peek()) {
      this.isWaiting = true;
      if (state.setWaitingLane(this.lane.id) !== this.lane.id) this.events.onRead(false);
      if (!ring.peek()) return undefined;
    }
    if (this.chunk?.block !== ring.block) {
      // Handlers get views of it.
      markAsUntransferable(ring.block.buffer);
      this.chunk = new Chunk(ring.block);
    }
    this.chunk.start = ring.start;
    this.chunk.end = ring.end;
    return this.chunk;
  }

  markDelivered(end: number): void {
    this.ring.markRead(end);
  }

  advance({ start }: Chunk): void {
    if (!this.hasRole) return;
    this.unreportedBytes += start - this.ring.start;
    this.ring.release(start);
    const isUrgent = this.unreportedBytes >= REPORT_BYTES;
    if (isUrgent) this.unreportedBytes = 0;
    this.events.onRead(isUrgent);
  }

  hold(holds: boolean): boolean {
    if (this.isCleared) return true;
    if (holds) return (this.hasRole = this.state.takeRole(this.lane.address));
    this.stopWaiting();
    if (this.hasRole) this.state.freeRole();
    this.hasRole = false;
    return true;
  }

  stopWaiting(): void {
    if (!this.isWaiting) return;
    this.isWaiting = false;
    if (this.state.setWaitingLane(0) !== 0) this.events.onRead(false);
  }

  onSettled(outcome: Outcome | undefined): void {
    this.events.onSettled(outcome);
  }

  /** For this thread alone. */
  clear(): void {
    this.hold(false);
    this.isCleared = true;
    this.chunk = undefined;
    this.ring.close();
  }
}
