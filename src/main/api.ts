import type { Deadline } from '../shared/base/deadline.js';
import type { ShardwireError } from '../shared/base/errors.js';
import type { Channel, Stream, Traffic } from '../shared/channel/api.js';
import type { DropCounts } from '../shared/link/drops.js';
import type { PathCache, PathOptions } from './paths/api.js';

export interface EngineOptions {
  /**
   * In order of preference: a kind, or `kind:name` ('tcp:eth0'). Default: SHARDWIRE_DEVICES (comma-separated), else
   * shm, verbs, tcp. An unknown kind throws; one that this host lacks is skipped.
   */
  devices?: readonly string[];
  /** Most links that one connection stripes over, each on another port. Both sides must set it. Default 1. */
  rails?: number;
  /** Worker threads per device; links are spread over them. Default 1. */
  shardsPerDevice?: number;
  /** 'auto' (default): this thread also polls while that is faster. 'worker': only the workers do. */
  progress?: 'auto' | 'worker';
  /**
   * Both sides prove that they hold it. It authenticates and does not encrypt. It has at least 16 bytes, once text has
   * lost the white space at its ends. Default: SHARDWIRE_SECRET.
   */
  secret?: string | Uint8Array;
  /** How long a thread polls after activity before it sleeps. Default 50; 0 never spins. */
  spinUs?: number;
  /** Silence after which a peer counts as lost. At least 100; default 10,000. */
  peerTimeoutMs?: number;
  /** Default 1 GiB. A connection uses the smaller of the two sides' limits. */
  maxMessageBytes?: number;
  /** What a stream copies for a sender that ignores back-pressure, beyond one message. Default 256 MiB. */
  maxQueuedBytes?: number;
  paths?: PathOptions;
}

/** Later releases add members. */
export type DeviceKind = 'shm' | 'tcp' | 'udp' | 'verbs' | 'verbs-ud' | 'sctp' | (string & {});

/**
 * Disposing an engine, listener, connection or group closes it, and never throws because of a peer. It also follows a
 * throw, so it delivers what was sent but finishes no stream: the peer sees ERR_CLOSED on those that were not ended.
 */
export interface Engine extends AsyncDisposable {
  /** What `onConnection` sends before it returns is delivered, even if the peer is already closing. */
  listen(options: ListenOptions, onConnection: (connection: Connection) => void): Promise<Listener>;
  /** `address` is 'host:port' or '[v6]:port'. Resolves once the data path has been proven. Default deadline 10 s. */
  connect(address: string, options?: ConnectOptions): Promise<Connection>;
  /** Zeroed, page-aligned memory that peers can be given access to. */
  allocate(byteLength: number): Region;
  readonly paths: PathCache;
  stats(): EngineStats;
  /**
   * Closes every listener, connection and group gracefully, then stops the workers. Default deadline 30 s. It rejects
   * for messages that may have been dropped, as a connection's `close` does: on connections that are still open, and on
   * those that it dialled, unless you destroyed them.
   */
  close(options?: Deadline): Promise<void>;
}

export interface ListenOptions {
  /** Default '127.0.0.1'. Any address beyond loopback needs the engine's `secret`, or `insecure: true`. */
  host?: string;
  /** Default 0: any free port. The port is this process's alone, also under node:cluster. */
  port?: number;
  /** Without a secret, a listener admits only its own user and root. This admits anyone. */
  insecure?: boolean;
  /** Decides on each authenticated request; a throw rejects that request only. Default: accept. */
  decide?(request: ConnectionRequest): Decision | Promise<Decision>;
}

export interface ConnectionRequest {
  readonly remoteAddress: string;
  readonly privateData: Buffer;
}

/** Private data, in a request or a decision, is at most 4,096 bytes. */
export interface Decision {
  accept: boolean;
  privateData?: Uint8Array;
}

export interface ConnectOptions extends Deadline {
  privateData?: Uint8Array;
}

export interface Listener extends AsyncDisposable {
  readonly host: string;
  readonly port: number;
  /** 'host:port', ready to pass to `connect`. */
  readonly address: string;
  /** Stops accepting; open connections go on. */
  close(): Promise<void>;
}

export interface Connection extends Channel, AsyncDisposable {
  /** The peer's IP address, as in node:net. */
  readonly remoteAddress: string;
  /** What the peer sent with its request or its acceptance. */
  readonly privateData: Buffer;
  readonly device: DeviceKind;
  /** The preferred devices that were passed over, and why. */
  readonly skipped: readonly { device: string; reason: string }[];
  /** Called once for each stream that the peer made with `openStream`, also those made before this call. */
  onStream(handler: (stream: Stream) => void): void;
  /** Lets this peer at a region. Send it the key, which is good on this connection only. */
  expose(region: Region, access: 'read' | 'readwrite'): Exposure;
  /** A structured-cloneable handle for `attach` in a worker thread. */
  share(): ChannelHandle;
  stats(): ConnectionStats;
  /**
   * Delivers all that either side had sent by the time it learned of the close, then closes. Default deadline 30 s.
   * It ends the numbered streams and those that this thread opened, except under a Duplex that has not been ended; on the
   * others the peer sees ERR_CLOSED. It rejects if it could not deliver, or if a message that `send` accepted was dropped
   * earlier and no call has rejected for that. It does not answer for streams that either application destroyed.
   */
  close(options?: Deadline): Promise<void>;
  /** Closes at once; the peer sees ERR_PEER_LOST. */
  destroy(): void;
}

declare const opaque: unique symbol;
export interface ChannelHandle {
  readonly [opaque]: 'channel';
}
export interface RegionHandle {
  readonly [opaque]: 'region';
}

export interface Region extends AsyncDisposable {
  /** Sending from these bytes needs no copy where the device can read them. */
  readonly bytes: Uint8Array;
  /** A structured-cloneable handle for `attach` in a worker thread. */
  share(): RegionHandle;
  /** Revokes its exposures and waits for operations in flight. A view kept past this is harmless. */
  free(options?: Deadline): Promise<void>;
}

export interface Exposure {
  readonly key: Uint8Array;
  /** Refuses new operations at once, and waits for those in flight. Default deadline 30 s, which cuts them off. */
  revoke(options?: Deadline): Promise<void>;
}

export interface Totals extends Traffic {
  /** How often a stream began to wait for the peer to take what it had been sent. */
  creditStalls: number;
}

export interface ConnectionStats extends Totals {
  /** How much of its messages this side has read straight from the sender's memory. */
  bytesPulled: number;
  /** One for each rail, whether it is up or not. */
  links: LinkStats[];
}

export interface LinkStats {
  device: string;
  /** A rail is down from when it stalls until it is heard from again. */
  up: boolean;
  /** With framing. */
  bytesSent: number;
  /** shardwire's own, not the kernel's: segments sent again, and stripes that another rail took over. */
  retransmits: number;
  /** Smoothed. Absent for a link that is down, and over shm and verbs, which measure none. */
  roundTripUs?: number;
  /** How much the link may have in flight now. Absent likewise. */
  windowBytes?: number;
  /** Of a rail: this side's interface, or its adapter and port. */
  port?: string;
  /** Of a rail: why its link was last lost, or could not be made. */
  lastFailure?: string;
}

export interface EngineStats extends Totals {
  connections: number;
  /** Fragments that hold someone's data: 0 once every connection has closed. */
  fragmentsInUse: number;
  drops: DropCounts;
  shards: ShardStats[];
}

export interface ShardStats {
  device: string;
  links: number;
  /** Rounds of polling that found work: those that the engine's own thread ran, and those that the worker did. */
  inlineRounds: number;
  workerRounds: number;
  /** How long the worker has been awake, spinning included. */
  workerBusyMs: number;
}

/** The channels of node:diagnostics_channel, each with its message. All are published on the engine's thread. */
export interface DiagnosticEvents {
  'shardwire:connect:start': { address: string };
  'shardwire:connect:error': { address: string; error: Error };
  /** A client's handshake has ended without a connection. */
  'shardwire:accept:error': { remoteAddress: string; error: Error };
  'shardwire:connection:open': { connection: Connection; isConnectingSide: boolean };
  /** `error` is undefined after a clean close. */
  'shardwire:connection:close': { connection: Connection; error: ShardwireError | undefined };
}
