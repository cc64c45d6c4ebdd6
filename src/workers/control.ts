import type { MessagePort } from 'node:worker_threads';
import type { Endpoint } from '../shared/devices/device.js';
import type { Patience } from '../shared/link/heartbeat.js';
import type { LinkId } from '../shared/link/link.js';

/** All that a worker needs to see the shard that the engine thread has made. */
export interface ShardTask {
  readonly controlPort: MessagePort;
  readonly deviceKind: string;
  readonly shardBuffer: SharedArrayBuffer;
  readonly poolBuffer: SharedArrayBuffer;
  readonly owner: number;
  readonly poller: number;
  readonly spinUs: number;
  readonly workerDoorbellFd: number;
  readonly readerDoorbell: { readonly fd: number; readonly armed: Int32Array };
}

/** What the engine thread calls through comlink. None of it carries data. */
export interface ShardControl {
  /** Returns -errno on failure. */
  addLink(link: LinkId, endpoint: Endpoint, patience: Patience): number;
  finishLink(link: LinkId): void;
  dropLink(link: LinkId): void;
  tryDropExposure(slot: number, patient: boolean): boolean;
}
