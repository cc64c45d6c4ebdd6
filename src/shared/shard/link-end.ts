import { asShardwireError, type ShardwireError } from '../base/errors.js';
import type { Endpoint, RxQueue, LinkMemory, MemoryPosition, ShardRequests } from '../devices/device.js';
import { type LinkId, LinkFailure, type PathMetrics } from '../link/link.js';
import type { PeerMemory } from '../link/peer-memory.js';
import { type Claim, Commit, NO_LISTENER, type SharedSlice, type TxQueue, type Transport } from '../link/transport.js';
import type { MbufId } from '../memory/pool.js';
import { HEADER_BYTES, isBulk, type Kind } from '../wire/fragment.js';
import { explainFailure } from './explain-failure.js';
import { type InboxReader, Notice } from './inbox.js';
import { PoolMemory } from './pool-memory.js';
import type { ShardClient } from './shard-client.js';

/** The calls about one link that go to the shard's worker. */
export interface LinkControl {
  readonly peerTimeoutMs: number;
  finish(): void;
  drop(): Promise<void>;
}

/** For the thread that goes on with a link. */
export type LinkPosition = MemoryPosition | undefined;

/** A link as the thread that uses it sees it. */
export class LinkEnd implements Transport, InboxReader {
  listener = NO_LISTENER;
  /** With headers. */
  bytesSent = 0;
  /** What the shard has reported, and what the listener was told. */
  failureCode = LinkFailure.None;
  failure: ShardwireError | undefined = undefined;
  readonly peerMemory: PeerMemory | undefined;
  readonly maxOvertaking: number;
  private readonly memory: LinkMemory;
  private readonly txQueue: TxQueue;
  private readonly rxQueue: RxQueue;
  private lastRetransmits = 0;
  private turnEndRequested = false;
  private dropped: Promise<void> | undefined = undefined;

  constructor(
    private readonly client: ShardClient,
    private readonly link: LinkId,
    endpoint: Endpoint,
    private readonly control: LinkControl,
    position?: LinkPosition,
  ) {
    const { options, outbox, heartbeatRequests } = client.shard;
    const requests: ShardRequests = {
      wantRoom: () => outbox.wantRoom(link),
      wantHeartbeat() {
        heartbeatRequests.add(link);
        client.alertWorker();
        client.driver.cycle.kick();
      },
    };
    const memory: LinkMemory =
      options.device.openMemory?.(endpoint, requests, position) ??
      new PoolMemory(client, link, () => this.notices(link, Notice.Room, 0, LinkFailure.None));
    this.maxOvertaking = options.device.maxOvertaking;
    this.memory = memory;
    this.txQueue = memory.txQueue;
    this.rxQueue = memory.rxQueue;
    this.peerMemory = memory.peerMemory;
  }

  get isUp(): boolean {
    return this.dropped === undefined;
  }

  get retransmits(): number {
    return this.isUp ? this.client.shard.retransmitsOf(this.link) : this.lastRetransmits;
  }

  get metrics(): PathMetrics | undefined {
    return this.isUp ? this.client.shard.queue.metricsOf?.(this.link) : undefined;
  }

  claim(payloadBytes: number, wishBytes: number): Claim | undefined {
    return this.txQueue.claim(payloadBytes, wishBytes);
  }

  hasRoom(payloadBytes: number): boolean {
    return this.txQueue.hasRoom(payloadBytes);
  }

  commit(payloadBytes: number, how: Commit): void {
    if (how !== Commit.Open) this.bytesSent += HEADER_BYTES + payloadBytes;
    if (how !== Commit.Control) this.client.observe(payloadBytes, true);
    this.txQueue.commit(payloadBytes, how);
    this.client.driver.cycle.kick();
  }

  sealed(payloadBytes: number): void {
    this.bytesSent += HEADER_BYTES + payloadBytes;
    this.txQueue.sealed(payloadBytes);
  }

  sendShared(streamId: number, slice: SharedSlice): boolean {
    if (!this.txQueue.sendShared?.(streamId, slice)) return false;
    this.bytesSent += HEADER_BYTES + slice.byteCount;
    this.client.observe(slice.byteCount, true);
    this.client.driver.cycle.kick();
    return true;
  }

  requestTurnEnd(): void {
    if (this.turnEndRequested) return;
    this.turnEndRequested = true;
    this.client.driver.atTurnEnd(this);
  }

  finish(): void {
    this.control.finish();
  }

  drop(): Promise<void> {
    this.listener = NO_LISTENER;
    this.lastRetransmits = this.retransmits;
    return (this.dropped ??= this.control.drop());
  }

  /** Nothing more is delivered here after this call, which delivers what was under way. False if the shard is stuck. */
  suspend(): boolean {
    return this.client.suspend(this.link);
  }

  resume(): void {
    if (this.isUp) this.client.reclaim(this.link);
  }

  handOver(): LinkPosition {
    return this.memory.handOver?.();
  }

  endTurn(): void {
    this.turnEndRequested = false;
    try {
      this.listener.onTurnEnd();
    } catch (error) {
      this.fail(error);
    }
  }

  mbuf(_link: LinkId, kind: Kind, subject: number, mbuf: MbufId, offset: number, length: number): void {
    // Without a payload it goes back first, as the listener may give the link to another thread.
    const block = this.rxQueue.blockOf(mbuf);
    if (length === 0) this.rxQueue.release(mbuf, offset);
    try {
      const messages = this.listener.onFragment(kind, subject, block, offset, length);
      if (isBulk(kind)) this.client.observe(messages > 1 ? length / messages : length, false);
    } catch (error) {
      this.fail(error);
    }
    if (length > 0) this.rxQueue.release(mbuf, offset + length);
  }

  notices(_link: LinkId, notices: number, flushId: number, failureCode: LinkFailure): void {
    try {
      if (notices & Notice.Acknowledged) this.listener.onAcknowledged(flushId);
      if (notices & Notice.Lost)
        this.fail(
          explainFailure(
            (this.failureCode = failureCode),
            this.client.shard.options.device,
            this.control.peerTimeoutMs,
          ),
        );
      else if (notices & Notice.Room) this.listener.onRoom();
    } catch (error) {
      this.fail(error);
    }
  }

  fail(error: unknown): void {
    const failure = asShardwireError(error);
    this.failure ??= failure;
    this.listener.onLost(failure);
  }
}
