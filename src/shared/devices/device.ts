import type { Completions } from '../link/completions.js';
import type { Drops } from '../link/drops.js';
import type { Timeouts } from '../link/heartbeat.js';
import type { LinkId, PathMetrics } from '../link/link.js';
import type { Linger } from '../link/linger.js';
import type { ExpectRegion, PeerMemory } from '../link/peer-memory.js';
import type { TxQueue } from '../link/transport.js';
import type { Block } from '../memory/block.js';
import type { Layout } from '../memory/layout.js';
import type { FragmentId, FragmentPool } from '../memory/pool.js';
import { unmapAll } from '../memory/shared-file.js';
import { addon } from '../native/addon.js';
import type { FieldValues, Frame } from '../wire/handshake.js';
import type { PathRecord } from '../wire/path-record.js';
import type { PortMatcher } from './ports.js';

/** What a shard knows of its device. */
export interface DataPath {
  readonly kind: string;
  /** Moving bytes costs the shard enough that bulk traffic is better left to its worker. */
  readonly offloadsBulk: boolean;
  /** How many fragments of other streams may be delivered ahead of one that was sent before them. */
  readonly maxOvertaking: number;
  /** For what its queue reports as `Loss.Device` plus `detail`. */
  readonly explainFailure?: (detail: number) => string;

  /** Called once in each thread that drives the shard. All state that they share comes from `layout`. */
  createQueue(layout: Layout, context: QueueContext): DeviceQueue;
  /** For a device whose fragments lie in memory of its own, and not in the engine's pool. */
  openMemory?(endpoint: Endpoint, requests: ShardRequests, position?: MemoryPosition): LinkMemory;
  /** For a device whose peers map regions: the asking side's part, which any thread can play. */
  readonly expectRegion?: ExpectRegion;
  /** For a device whose peers map regions. Answers a Map request, without a grant if it is denied. Never waits. */
  readonly passRegion?: (name: Uint8Array, key: Uint8Array, grant: RegionGrant | undefined) => void;
}

export interface Device extends DataPath {
  /** The size of the path test's larger fragment: more than any packet on the way can hold. */
  readonly probeBytes: number;
  /** The handshake's socket becomes the link, so no other device can be tried after this one. */
  readonly takesSocket: boolean;
  /** For a path that can fail without a word: how long the connecting side waits to hear the peer's shard at all. */
  readonly firstAnswerMs?: number;
  /** For a device whose links can be rails. */
  readonly ports?: PortMatcher;

  /** The connecting side's first step. It and each later one throws the reason why the device cannot serve. */
  offer(setup: LinkSetup): Offer | Promise<Offer>;
  /** Called once for each socket that a listener listens on. */
  listen(socket: number, drops: Drops): DeviceAcceptor;
}

/** One exposure of a region, as handles that any thread can use. */
export interface RegionGrant {
  readonly file: number;
  readonly mapping: number;
  readonly byteLength: number;
  readonly writable: boolean;
  readonly guardIndex: number;
  readonly guardGeneration: number;
}

/** What the handshake has established. */
export interface LinkSetup {
  /** The handshake's TCP socket, which node:net owns. */
  readonly socket: number;
  readonly localAddress: string;
  /** From `kind:name`. */
  readonly deviceName: string | undefined;
  /** Random, and known to the two sides alone. */
  readonly token: Buffer;
  /** Aborted when either side has given up on the offer. */
  readonly signal: AbortSignal;
  /** From the engine's cache, which forgets the path if the link then fails. */
  findPath(own: FabricAddress, peer: FabricAddress, pkey?: number): Promise<PathRecord>;
  /** The station of the shard that is to take the link. `open` is called if that is a new shard. */
  findHca<S extends HcaContext>(name: string, open: () => Promise<S>): Promise<S>;
}

/** For a device whose links are made from something of their shard's, such as an adapter's queues. */
export interface HcaContext {
  readonly name: string;
  readonly info: HcaInfo;
  /** Called while it has no link, before the pool's pages go back to the system. */
  letGoOfPool(): void;
  /** Afterwards the device touches none of the pool. */
  close(): Promise<void>;
}

/** What any thread knows of a station. */
export interface HcaInfo {
  readonly id: number;
  /** Once this word is 1, the station takes no new link. */
  readonly isBroken: Int32Array;
}

/** On RoCE the LID is 0. */
export interface FabricAddress {
  readonly lid: number;
  readonly gid: string;
}

export interface Offer {
  readonly fields: FieldValues;
  /**
   * `ping`, which may be called once, resolves when the peer's engine thread has had a turn,
   * and its shard has the link if it has made one.
   */
  complete(answer: Frame, ping: () => Promise<void>): Endpoint | Promise<Endpoint>;
  /** Frees what only the offer needed, whether or not it was completed. */
  close(): void | Promise<void>;
}

/** A device's part in one listener. */
export interface DeviceAcceptor {
  answer(setup: LinkSetup, offer: Frame): Answer | Promise<Answer>;
  /** Call it when no answer is under way. */
  close?(): void;
}

export interface Answer {
  readonly fields: FieldValues;
  /** Must be called, once the fields have been sent. */
  complete(): Endpoint | Promise<Endpoint>;
}

/** One side of a link, as handles that any thread can use. The engine thread owns them. */
export interface Endpoint {
  /** Or NO_SOCKET. */
  readonly socket: number;
  readonly mappings: readonly number[];
  /** Beside a socket that cannot show the peer's going: one that carries nothing, and does. */
  readonly controlSocket?: number;
  /** The id of the station that it was made from. */
  readonly hca?: number;
  /** Frees what else the device has put in it. It stays with the engine thread. */
  readonly release?: () => Promise<void>;
}

export const NO_SOCKET = -1;

/** Of a link that is made of rails, which come and go. */
export interface BondEndpoint extends Endpoint {
  readonly railCount: number;
  readonly gaugeBuffer: SharedArrayBuffer;
}

export async function closeEndpoint({ socket, mappings, controlSocket, release }: Endpoint): Promise<void> {
  if (socket !== NO_SOCKET) addon.close(socket);
  if (controlSocket !== undefined) addon.close(controlSocket);
  unmapAll(mappings);
  await release?.();
}

/** Where an application thread finds the fragments that the queue reported. It releases them in that order. */
export interface RxQueue {
  /** `end` is the offset past the payload. */
  blockOf(fragment: FragmentId, end: number): Block;
  release(fragment: FragmentId, end: number): void;
}

/** How far a link's memory has been written and released, for another thread to go on from. */
export type MemoryPosition = readonly (readonly number[])[];

/** What a link's memory asks of its shard, from any thread. */
export interface ShardRequests {
  /** Asks for a Room notice. */
  wantRoom(): void;
  /** Has the shard call `Queue.pulse` soon, even if this thread then blocks. */
  wantHeartbeat(): void;
}

export interface LinkMemory {
  readonly position?: () => MemoryPosition;
  readonly txQueue: TxQueue;
  readonly rxQueue: RxQueue;
  readonly peerMemory?: PeerMemory;
}

export interface QueueContext {
  /** Readable whenever a queue that has gone to rest has work. */
  readonly poller: number;
  /** It is in the poller, with TIMER_TOKEN. */
  readonly timer: number;
  readonly drops: Drops;
  readonly hca: HcaInfo | undefined;
  readonly pool: FragmentPool;
  /** The tag of this shard's fragments. */
  readonly owner: number;
  readonly linger: Linger;
  readonly completions: Completions;
  /** Whether this thread is a worker that sends what the engine thread posts, and so is always free to send more. */
  readonly isOffloaded: (link: LinkId) => boolean;
}

/** A device's data half. Every call does bounded work, and all but `forget` and the last two hold the shard's lock. */
export interface DeviceQueue {
  /** Its links ride on others, whose shards watch for silence. */
  readonly needsNoHeartbeat?: boolean;
  /** Returns -errno on failure. */
  attach(link: LinkId, endpoint: Endpoint, timeouts: Timeouts): number;
  /** Hangs up, and lets go of every fragment. */
  detach(link: LinkId): void;
  /** For a detached link, until it returns true: the device then touches nothing of the link's. */
  quiesce?(link: LinkId, now: number): boolean;
  /** Drops what the calling thread alone keeps for a detached link. */
  forget?(link: LinkId): void;
  /** Absent where the device has memory of its own. */
  readonly transmitter?: Transmitter;
  /** Where the shard itself finds a fragment that is being reported. */
  blockOf(link: LinkId, fragment: FragmentId, end: number): Block;
  /** Returns how much it did. `signalled`: the poller is known to be readable. */
  poll(now: number, signalled: boolean): number;
  /**
   * Called now and then while the pool is short of fragments to receive into. A link that has been waiting for the
   * rest of one fragment since the last call reports the part that has come, and lets go. Returns how many did.
   */
  releaseStalled?(): number;
  /** Sends a sign of life and the last mark seen. False if it must be tried again later. */
  sendHeartbeat(link: LinkId, flushId: number): boolean;
  /** For a device whose peers do not answer what arrives by themselves: sends a pulse that asks for one. */
  solicit?(link: LinkId, flushId: number): void;
  /** Hangs up the sending side, once all that was posted has left. */
  finish(link: LinkId): void;
  /** Prepares for nobody polling. False if that cannot be yet. */
  rest(now: number): boolean;
  /** -errno if a call of the link's has failed and none has succeeded since, else 0. */
  pendingErrorOf?(link: LinkId): number;
  /** In segments. */
  retransmitsOf?(link: LinkId): number;
  metricsOf?(link: LinkId): PathMetrics | undefined;
}

export interface Transmitter {
  /** Takes over one reference, and hands it back through `Completions.sent`. */
  post(link: LinkId, fragment: FragmentId): void;
  /** Returns how much it did. */
  transmit(): number;
}
