import { randomFillSync } from 'node:crypto';
import { ShardwireError } from '../../shared/base/errors.js';
import type { Endpoint, RegionGrant } from '../../shared/devices/device.js';
import type { Patience } from '../../shared/link/heartbeat.js';
import type { LinkId } from '../../shared/link/link.js';
import { MOST_EXPOSURES } from '../../shared/shard/exposures.js';
import { Reader } from '../../shared/shard/inbox.js';
import { Port } from '../../shared/shard/port.js';
import { KEY_WORDS } from '../../shared/wire/one-sided.js';
import { Bundles } from './bundles.js';
import { EngineLink, type ExposureSlot } from './engine-link.js';
import { handlesOf, type HostParts, ShardHost } from './shard-host.js';

/** A link that has just been made. Its listener may hear from it before `attached` resolves, and may then send. */
export interface NewLink {
  readonly id: LinkId;
  readonly end: EngineLink;
  readonly attached: Promise<unknown>;
}

/** A shard whose links the engine thread uses. */
export class EngineHost extends ShardHost {
  /** Shards that ring this one's doorbell, and so must stop before it is closed. */
  readonly dependents = new Set<ShardHost>();
  private readonly port: Port;
  private readonly bundles = new Bundles();
  private readonly freeSlots: number[] = [];
  private slotCount = 0;
  private crash: ShardwireError | undefined = undefined;

  constructor(parts: HostParts) {
    const { driver, settings, isBonding } = parts;
    super(parts, driver.doorbell);
    const inline = { gateFd: this.plan.readerGateFd, onCrash: (error: ShardwireError) => this.onCrash(error) };
    this.port = new Port(this.shard, {
      reader: Reader.Engine,
      driver,
      workerDoorbell: this.workerDoorbell,
      inline: settings.progress === 'auto' && !isBonding ? inline : undefined,
    });
  }

  /** Owns the endpoint if it returns. */
  addLink(endpoint: Endpoint, patience: Patience, bundleName?: string): NewLink {
    const id = this.nextLinkId();
    // With stations, a device has several shards even where shardsPerDevice is 1.
    const bundle = bundleName && !this.parts.station ? this.bundles.add(id, bundleName) : undefined;
    const peerTimeoutMs = patience.ownMs;
    const end = new EngineLink(this.port, id, endpoint, {
      peerTimeoutMs,
      finish: () => void this.thread.tell((control) => control.finishLink(id)),
      startHub: (position, order) =>
        void this.thread.tell((control) =>
          control.startHub({ link: id, endpoint: handlesOf(endpoint), peerTimeoutMs, position }, order),
        ),
      drop: () => this.dropLink(id, endpoint),
      expose: (grant) => this.expose(id, grant),
    });
    this.port.readers[id] = end;
    return { id, end, attached: this.attach(id, endpoint, { ...patience, bundle }, Reader.Engine) };
  }

  protected forget(link: LinkId): void {
    this.bundles.remove(link);
    this.port.forget(link);
  }

  protected async abandon(death: ShardwireError): Promise<void> {
    this.port.close(this.crash ?? death);
    await Promise.all([...this.dependents].map((host) => host.stop()));
  }

  private onCrash(error: ShardwireError): void {
    this.crash ??= error;
    void this.stop();
  }

  private expose(link: LinkId, grant: RegionGrant): ExposureSlot {
    if (this.freeSlots.length === 0 && this.slotCount === MOST_EXPOSURES) {
      throw new ShardwireError('ERR_NO_RESOURCES', `A shard holds ${MOST_EXPOSURES} exposures. Revoke some first.`);
    }
    const { exposures } = this.shard;
    const key = randomFillSync(new Int32Array(KEY_WORDS));
    const slot = (key[0] = this.freeSlots.pop() ?? this.slotCount++);
    exposures.open(key, link, grant);
    return {
      key: new Uint8Array(key.buffer),
      deny: () => exposures.deny(slot),
      tryDrop: async (patient) => {
        // A shard without a worker runs no more rounds.
        const dropped = await this.thread
          .call((control) => control.tryDropExposure(slot, patient))
          .catch(() => this.finished.then(() => true));
        if (!dropped) return false;
        exposures.forget(slot);
        this.freeSlots.push(slot);
        return true;
      },
    };
  }
}
