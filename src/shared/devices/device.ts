import type { Socket } from 'node:net';
import type { Completions } from '../link/completions.js';
import type { Drops } from '../link/drops.js';
import type { Timeouts } from '../link/heartbeat.js';
import type { LinkId, PathMetrics } from '../link/link.js';
import type { Linger } from '../link/linger.js';
import type { ExpectRegion, PeerMemory } from '../link/peer-memory.js';
import type { TxQueue } from '../link/transport.js';
import type { Block } from '../memory/block.js';
import type { Layout } from '../memory/layout.js';
import type { MbufId, MbufPool } from '../memory/pool.js';
import { unmapAll } from '../memory/shared-file.js';
import { addon } from '../native/addon.js';
import type { FieldValues, Frame } from '../wire/handshake.js';
import type { PathRecord } from '../wire/path-record.js';
import type { PortMatcher } from './ports.js';

/*
 * The contract between the engine and a device. A new device implements `Device` and is listed in index.ts.
 *
 * Link setup runs on the engine thread. The handshake carries each side's `fields` to the other over TCP:
 *
 *   connecting side                         listening side
 *   Device.offer       -- Offer.fields -->  DeviceAcceptor.answer (from Device.listen)
 *   Offer.complete     <- Answer.fields --  Answer.complete
 *
 * Each `complete` returns an `Endpoint`, which a shard passes to `DeviceQueue.attach`. From then on the queue must
 * deliver every fragment once, in the order that link/ordering.ts defines, or else report the link as failed.
 *
 * Over a reliable kernel socket, implement `SocketProtocol` and reuse `SocketQueue`, as tcp/tcp.ts does. Over
 * unreliable datagrams, implement `DatagramDevice` and reuse `ReliableLinks`, as verbs/ud-queue.ts does.
 *
 * If an endpoint has `secrets`, the queue must send nothing but cipher records: see encryption/.
 */

/** A device's data path: what a shard needs in order to move fragments over it. */
export interface DataPath {
  /** Its name in the `devices` option. */
  readonly kind: string;
  /** For a variant of another device: the kind that users know it by. */
  readonly reportedAs?: string;
  /** Whether moving bytes costs enough CPU that bulk traffic is better left to the shard's worker. */
  readonly offloadsBulk: boolean;
  /** How many fragments of other streams may be delivered ahead of one that was sent before them. */
  readonly maxOvertaking: number;
  /** Whether its transmitter takes indirect mbufs. */
  readonly sendsIndirect?: boolean;
  /** For a device that sends in order: the most bulk that a link holds while another of its streams sends small messages. */
  readonly maxBulkAheadBytes?: number;
  /** The error text for a failure that the queue reported as `LinkFailure.Device + detail`. */
  readonly explainFailure?: (detail: number) => string;

  /** Called once in each thread that drives the shard. All state that those threads share must come from `layout`. */
  createQueue(layout: Layout, context: QueueContext): DeviceQueue;
  /** For a device that keeps fragments in its own memory, such as a ring, instead of the engine's pool. */
  openMemory?(endpoint: Endpoint, requests: ShardRequests, position?: MemoryPosition): LinkMemory;
  /** For a device whose peers map regions: prepares to receive one. Callable from any thread. */
  readonly expectRegion?: ExpectRegion;
  /** For a device whose peers map regions: answers a Map request, with no grant if it is denied. Never blocks. */
  readonly passRegion?: (name: Uint8Array, key: Uint8Array, grant: RegionGrant | undefined) => void;
}

/** A transport, such as tcp or verbs: its limits as data, its data path, and the two ends of link setup. */
export interface Device extends DataPath {
  /** The size of the path test's larger fragment. It must exceed the path's MTU. */
  readonly pathTestBytes: number;
  /** The handshake's socket becomes the link, so no other device can be tried after this one. */
  readonly takesSocket: boolean;
  /** Its bytes never leave the host, so its links are not encrypted. */
  readonly staysOnHost?: boolean;
  /** The listening side binds a port of the device's own protocol, with the number in `LinkSetup.listenerPort`. */
  readonly bindsPort?: boolean;
  /** For a path that can fail silently: how long the connecting side waits for the first packet from the peer. */
  readonly firstAnswerMs?: number;
  /** For a device whose links can be rails: lists its hardware ports, and matches them with the peer's. */
  readonly ports?: PortMatcher;

  /**
   * Starts link setup on the connecting side. If the device cannot serve, this or any later step throws the reason, and
   * the next device is tried, unless this one has taken the socket.
   */
  offer(setup: LinkSetup): Offer | Promise<Offer>;
  /** Called once for each socket that a listener listens on. */
  listen(socket: number, drops: Drops): DeviceAcceptor;
  /** For a device that shares memory with its peers: how much of that an engine has in use. */
  sharedBytes?(engineId: string): number;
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

/** What one link's keys are derived from. No other link has the same. */
export interface LinkSecrets {
  readonly send: Uint8Array;
  readonly receive: Uint8Array;
  readonly recordsPerKey: number;
}

/** What the handshake gives a device for setting up one link. */
export interface LinkSetup {
  /** Distinguishes this side's engine from any other. */
  readonly engineId: string;
  /** The handshake's TCP socket, which node:net owns. */
  readonly socket: number;
  readonly localAddress: string;
  /** The listening process's own port, where the handshake's is shared among processes. Otherwise 0: the handshake's. */
  readonly listenerPort: number;
  /** The `name` of `kind:name`, if the user chose an interface or adapter. */
  readonly deviceName: string | undefined;
  /** On the connecting side, after a path has failed: how many of its likeliest ports to pass over. */
  readonly portChoice?: number;
  /** Random, and new for each offer. */
  readonly token: Buffer;
  /** If the link is to be encrypted. */
  readonly secrets: LinkSecrets | undefined;
  /** Aborted when either side has given up on the offer. */
  readonly signal: AbortSignal;
  /** Without the addon: ends the handshake, and gives its socket as node:net has it. */
  takeSocket(): Socket;
  /** Looks up a path record in the engine's cache, which forgets it if the link then fails. */
  findPath(own: FabricAddress, peer: FabricAddress, pkey?: number): Promise<PathRecord>;
  /** The HCA context of the shard that will take the link. `open` is called if that is a new shard. */
  findHca<S extends HcaContext>(name: string, open: () => Promise<S>): Promise<S>;
}

/** Adapter resources that all links of one shard share, such as a completion queue and registered memory. */
export interface HcaContext {
  readonly name: string;
  readonly info: HcaInfo;
  /** Deregisters the pool's memory. Called while there is no link, before the pool's pages go back to the system. */
  deregisterPool(): void;
  /** Afterwards the device touches none of the pool. */
  close(): Promise<void>;
}

/** The part of an `HcaContext` that any thread can use. */
export interface HcaInfo {
  readonly id: number;
  /** Once this word is 1, the context takes no new link. */
  readonly isBroken: Int32Array;
}

/** The address of an adapter's port. On RoCE the LID is 0. */
export interface FabricAddress {
  readonly lid: number;
  readonly gid: string;
}

/** The connecting side's half of link setup. */
export interface Offer {
  readonly fields: FieldValues;
  /**
   * Takes the listener's answer, and returns the link's endpoint. `ping` may be called once. It resolves when the
   * peer's event loop has run, and the peer's shard has attached its end of the link, if it has made one.
   */
  complete(answer: Frame, ping: () => Promise<void>): Endpoint | Promise<Endpoint>;
  /** Frees what only the offer needed, whether or not it was completed. */
  close(): void | Promise<void>;
}

/** A device's state for one listening socket. */
export interface DeviceAcceptor {
  /** Responds to a peer's offer. Throws the reason if the device cannot serve. */
  answer(setup: LinkSetup, offer: Frame): Answer | Promise<Answer>;
  /** Called only while no answer is in progress. */
  close?(): void;
}

/** The listening side's half of link setup. */
export interface Answer {
  readonly fields: FieldValues;
  /** Always called, once `fields` have been sent to the peer. */
  complete(): Endpoint | Promise<Endpoint>;
}

/** One end of a link, as handles that any thread can use. The engine thread owns them. A device may add fields. */
export interface Endpoint {
  /** Or NO_SOCKET. */
  readonly socket: number;
  /** In its place, without the addon. */
  readonly netSocket?: Socket;
  /** Handles of shared-memory mappings. */
  readonly mappings: readonly number[];
  /** A TCP socket that carries no data and shows the peer's hang-up, for when `socket` cannot show it. */
  readonly controlSocket?: number;
  /** Those of the `LinkSetup`. The handshake adds them. */
  readonly secrets?: LinkSecrets;
  /** The id of the `HcaContext` that the link was made from. */
  readonly hca?: number;
  /** Frees the device's other resources for the link. It is called while the mappings stand, and is not passed to other threads. */
  readonly release?: () => Promise<void>;
}

export const NO_SOCKET = -1;

/** The endpoint of a bond: a link made of rails, which are added and removed while it lives. */
export interface BondEndpoint extends Endpoint {
  readonly railCount: number;
  readonly gaugeBuffer: SharedArrayBuffer;
}

export async function closeEndpoint({ socket, mappings, controlSocket, release }: Endpoint): Promise<void> {
  if (socket !== NO_SOCKET) addon.close(socket);
  if (controlSocket !== undefined) addon.close(controlSocket);
  const released = release?.();
  unmapAll(mappings);
  await released;
}

/** Where an application thread reads the fragments that the queue reported. It releases them in the same order. */
export interface RxQueue {
  blockOf(mbuf: MbufId): Block;
  /** `end` is the offset past the payload. */
  release(mbuf: MbufId, end: number): void;
}

/** The write and release positions in a link's memory, from which another thread can take over. */
export type MemoryPosition = readonly (readonly number[])[];

/** What a link's memory asks of its shard, from any thread. */
export interface ShardRequests {
  /** Asks for a Room notice. */
  wantRoom(): void;
  /** Has the shard call `DeviceQueue.sendHeartbeat` soon, even if this thread then blocks. */
  wantHeartbeat(): void;
}

/** One thread's access to a link whose fragments are in the device's own memory. */
export interface LinkMemory {
  /** This thread does not use it afterwards. */
  readonly handOver?: () => MemoryPosition;
  readonly txQueue: TxQueue;
  readonly rxQueue: RxQueue;
  readonly peerMemory?: PeerMemory;
}

/** What a shard provides to its `DeviceQueue`. */
export interface QueueContext {
  /** The shard's epoll descriptor. After `rest`, it must become readable as soon as the queue has work. */
  readonly poller: number;
  /** A timerfd, already in `poller` with TIMER_TOKEN. */
  readonly timer: number;
  /** Counts discarded datagrams by cause. */
  readonly drops: Drops;
  readonly hca: HcaInfo | undefined;
  readonly pool: MbufPool;
  /** The owner tag with which to allocate from `pool`. */
  readonly owner: number;
  /** Decides how long to wait for a fragment that its sender may still append to. See `isSealed`. */
  readonly linger: Linger;
  /** Where the queue reports fragments received and sent, and failed links. */
  readonly completions: Completions;
  /** Whether this thread is a worker that sends what the engine thread posts, and so is always free to send more. */
  readonly isOffloaded: (link: LinkId) => boolean;
}

/**
 * Moves the fragments of all links of one shard. The shard drives it in rounds of `poll` and `transmit`, and calls
 * `rest` before it sleeps. Results go to `QueueContext.completions`.
 *
 * Every call does bounded work and never blocks. All but `forget`, `retransmitsOf` and `metricsOf` are made under the
 * shard's lock. Times are microseconds from `addon.nowUs`, which wraps at 32 bits.
 */
export interface DeviceQueue {
  /** True if its links run over other links, whose shards do the heartbeats. */
  readonly needsNoHeartbeat?: boolean;
  /** Starts serving a link. Returns -errno on failure. */
  attach(link: LinkId, endpoint: Endpoint, timeouts: Timeouts): number;
  /** Hangs up, and releases every mbuf that it holds for the link. */
  detach(link: LinkId): void;
  /**
   * Called after `detach` until it returns true, which promises that the device no longer touches the link's memory.
   */
  quiesce?(link: LinkId, now: number): boolean;
  /** Drops the calling thread's private state for a detached link. */
  forget?(link: LinkId): void;
  /** The send side. Absent if the device has `openMemory`: senders then write to its `TxQueue` directly. */
  readonly transmitter?: Transmitter;
  /** The memory of a fragment that is being reported as received. */
  blockOf(link: LinkId, mbuf: MbufId): Block;
  /** Receives, and returns a count of the work done: 0 if idle. `signalled`: the poller is known to be readable. */
  poll(now: number, signalled: boolean): number;
  /**
   * Called periodically while the pool is short of receive buffers. A link that has waited for the rest of one fragment
   * since the last call reports the part that has arrived, and releases its buffer. Returns how many did.
   */
  releaseStalled?(): number;
  /** Sends a heartbeat with the latest flush id received. False if it must be tried again later. */
  sendHeartbeat(link: LinkId, flushId: number): boolean;
  /** For a device that has no acknowledgements of its own: sends a heartbeat that asks for one in return. */
  solicit?(link: LinkId, flushId: number): void;
  /** Shuts down the sending direction, once all that was posted has been sent. */
  finish(link: LinkId): void;
  /** Arms wake-ups, so that the shard can sleep on the poller. False if it must keep polling. */
  rest(now: number): boolean;
  /** -errno if a call of the link's has failed and none has succeeded since, else 0. */
  pendingErrorOf?(link: LinkId): number;
  /** How many segments the link has retransmitted. */
  retransmitsOf?(link: LinkId): number;
  /** The link's round trip and window, for `stats`. */
  metricsOf?(link: LinkId): PathMetrics | undefined;
}

/** The send side of a queue whose fragments are in the engine's pool. */
export interface Transmitter {
  /** Queues a fragment. Takes over one reference to its mbuf, and hands it back through `Completions.sent`. */
  post(link: LinkId, mbuf: MbufId): void;
  /** Sends queued fragments, and returns a count of the work done: 0 if idle. */
  transmit(): number;
}
