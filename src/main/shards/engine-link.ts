import type { Endpoint, RegionGrant } from '../../shared/devices/device.js';
import type { LinkId } from '../../shared/link/link.js';
import { type LinkControl, LinkEnd, type LinkPosition } from '../../shared/shard/link-end.js';
import type { ShardClient } from '../../shared/shard/shard-client.js';
import type { HubOrder } from '../../shared/sharing/hub.js';

/** An exposure's place in its shard. */
export interface ExposureSlot {
  readonly key: Uint8Array;
  /** No new call gets through. */
  deny(): void;
  /** True once the shard has let go of the region. If `patient`, not while a transfer is under way. */
  tryDrop(patient: boolean): Promise<boolean>;
}

export interface EngineLinkControl extends LinkControl {
  expose(grant: RegionGrant): ExposureSlot;
  /** For a suspended link: a hub in the shard's worker goes on with it. */
  startHub(position: LinkPosition, order: HubOrder): void;
}

/** A link in the thread that owns it, which can do more with it than send and receive. */
export class EngineLink extends LinkEnd {
  constructor(
    client: ShardClient,
    link: LinkId,
    endpoint: Endpoint,
    readonly host: EngineLinkControl,
  ) {
    super(client, link, endpoint, host);
  }
}
