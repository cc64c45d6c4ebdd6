import type { LinkId, Loss } from '../link/link.js';
import type { Linger } from '../link/linger.js';
import type { ExpectRegion, PeerMemory } from '../link/peer-memory.js';
import type { Outlet } from '../link/transport.js';
import type { Block } from '../memory/block.js';
import type { Layout } from '../memory/layout.js';
import type { FragmentId, FragmentPool } from '../memory/pool.js';
import { unmapAll } from '../memory/shared-file.js';
import { addon } from '../native/addon.js';
import type { Kind } from '../wire/fragment.js';
import type { FieldValues, Frame } from '../wire/handshake.js';

export interface Device {
  readonly kind: string;
  /** The size of the path test's larger fragment: more than any packet on the way can hold. */
  readonly probeBytes: number;
  /** The handshake's socket becomes the link, so no other device can be tried after this one. */
  readonly takesSocket: boolean;
  /** Moving bytes costs the shard enough that bulk traffic is better left to its worker. */
  readonly offloadsBulk: boolean;

  /** The connecting side's first step. It and the next two throw the reason why the device cannot serve. */
  offer(meeting: Meeting): Offer;
  answer(meeting: Meeting, offer: Frame): { fields: FieldValues; endpoint: Endpoint };

  /** Called once in each thread that drives the shard. All state that they share comes from `layout`. */
  createQueue(layout: Layout, context: QueueContext): Queue;
  /** For a device whose fragments lie in memory of its own, and not in the engine's pool. */
  openMemory?(endpoint: Endpoint, wantRoom: () => void, position?: MemoryPosition): LinkMemory;
  /** For a device whose peers map regions: the asking side's part, which any thread can play. */
  readonly expectRegion?: ExpectRegion;
  /** For a device whose peers map regions. Answers a Map request, without a grant if it is denied. Never waits. */
  readonly passRegion?: (name: Uint8Array, key: Uint8Array, grant: RegionGrant | undefined) => void;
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
export interface Meeting {
  /** The handshake's TCP socket, which node:net owns. */
  readonly socket: number;
  readonly localAddress: string;
  /** From `kind:name`. */
  readonly deviceName: string | undefined;
  /** Random, and known to the two sides alone. */
  readonly token: Buffer;
}

export interface Offer {
  readonly fields: FieldValues;
  complete(answer: Frame): Endpoint;
  /** Frees what only the offer needed, whether or not it was completed. */
  close(): void;
}

/** One side of a link, as handles that any thread can use. The engine thread owns them. */
export interface Endpoint {
  readonly socket: number;
  readonly mappings: readonly number[];
}

export function closeEndpoint({ socket, mappings }: Endpoint): void {
  addon.close(socket);
  unmapAll(mappings);
}

/** Where an application thread finds the fragments that the queue reported. It releases them in that order. */
export interface Inlet {
  /** `end` is the offset past the payload. */
  blockOf(fragment: FragmentId, end: number): Block;
  release(fragment: FragmentId, end: number): void;
}

/** How far a link's memory has been written and released, for another thread to go on from. */
export type MemoryPosition = readonly (readonly number[])[];

export interface LinkMemory {
  readonly position?: () => MemoryPosition;
  readonly outlet: Outlet;
  readonly inlet: Inlet;
  readonly peerMemory?: PeerMemory;
}

export interface QueueContext {
  /** Readable whenever a queue that has gone to rest has work. */
  readonly poller: number;
  readonly pool: FragmentPool;
  /** The tag of this shard's fragments. */
  readonly owner: number;
  readonly linger: Linger;
  readonly completions: Completions;
}

/** A device's data half. Every call but `forget` is made under the shard's lock, and does bounded work. */
export interface Queue {
  /** Returns -errno on failure. */
  attach(link: LinkId, endpoint: Endpoint): number;
  /** Hangs up, and lets go of every fragment. */
  detach(link: LinkId): void;
  /** Drops what the calling thread alone keeps for a detached link. */
  forget?(link: LinkId): void;
  /** Absent where the device has memory of its own. */
  readonly transmitter?: Transmitter;
  /** Where the shard itself finds a fragment that is being reported. */
  blockOf(link: LinkId, fragment: FragmentId, end: number): Block;
  /** Returns how much it did. `signalled`: the poller is known to be readable. */
  poll(now: number, signalled: boolean): number;
  /** Sends a sign of life and the last mark seen. False if it must be tried again later. */
  pulse(link: LinkId, mark: number): boolean;
  /** Hangs up the sending side, once all that was posted has left. */
  finish(link: LinkId): void;
  /** Prepares for nobody polling. False if that cannot be yet. */
  rest(): boolean;
}

export interface Transmitter {
  /** Takes over one reference, and hands it back through `Completions.sent`. */
  post(link: LinkId, fragment: FragmentId): void;
  /** Returns how much it did. */
  transmit(now: number): number;
}

/** What a queue tells its shard. */
export interface Completions {
  /** Whether `received` may be called once. */
  canReceive(link: LinkId): boolean;
  /** The pool is out of fragments to receive into. */
  starve(): void;
  /**
   * The payload lies at `offset` in the fragment's block. A pool fragment comes with a reference. False if it has
   * broken the protocol, which the queue then reports.
   */
  received(link: LinkId, kind: Kind, subject: number, fragment: FragmentId, offset: number, length: number): boolean;
  sent(link: LinkId, fragment: FragmentId): void;
  heard(link: LinkId): void;
  acknowledged(link: LinkId, mark: number): void;
  roomMade(link: LinkId): void;
  /** Detaches the link before it returns. */
  lost(link: LinkId, loss: Loss): void;
}
