import type { MessagePort } from 'node:worker_threads';
import type { Endpoint, StationFacts } from '../shared/devices/device.js';
import type { Patience } from '../shared/link/heartbeat.js';
import type { LinkId } from '../shared/link/link.js';
import type { LinkPosition } from '../shared/shard/link-end.js';
import type { HubOrder } from '../shared/sharing/hub.js';

/** All that a worker needs to see the shard that the engine thread has made. */
export interface ShardTask {
  readonly controlPort: MessagePort;
  readonly deviceKind: string;
  readonly shardBuffer: SharedArrayBuffer;
  readonly poolBuffer: SharedArrayBuffer;
  readonly dropsBuffer: SharedArrayBuffer;
  readonly owner: number;
  readonly poller: number;
  readonly alarm: number;
  readonly station: StationFacts | undefined;
  readonly spinUs: number;
  readonly workerDoorbellFd: number;
  readonly readerDoorbell: { readonly fd: number; readonly armed: Int32Array };
}

export interface MovedLink {
  readonly link: LinkId;
  readonly endpoint: Endpoint;
  readonly peerTimeoutMs: number;
  readonly position: LinkPosition;
}

/** What the engine thread calls through comlink. */
export interface ShardControl {
  /** Returns -errno on failure. */
  addLink(link: LinkId, endpoint: Endpoint, patience: Patience): number;
  finishLink(link: LinkId): void;
  startHub(link: MovedLink, order: HubOrder): void;
  dropLink(link: LinkId): Promise<void>;
  tryDropExposure(slot: number, patient: boolean): boolean;
}
