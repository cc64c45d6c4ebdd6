import { randomFillSync } from 'node:crypto';
import { ShardwireError } from '../shared/base/errors.js';
import { closeEndpoint, type Device, type Endpoint, type RegionGrant, type Station } from '../shared/devices/device.js';
import { ALARM_TOKEN } from '../shared/devices/poller.js';
import type { Drops } from '../shared/link/drops.js';
import type { Patience } from '../shared/link/heartbeat.js';
import { type LinkId, MAX_LINKS } from '../shared/link/link.js';
import { Doorbell } from '../shared/memory/doorbell.js';
import { Layout } from '../shared/memory/layout.js';
import type { FragmentPool } from '../shared/memory/pool.js';
import { addon, checked, errorName, systemError } from '../shared/native/addon.js';
import type { Driver } from '../shared/shard/driver.js';
import { MOST_EXPOSURES } from '../shared/shard/exposures.js';
import { Reader } from '../shared/shard/inbox.js';
import { Port } from '../shared/shard/port.js';
import { Shard } from '../shared/shard/shard.js';
import { KEY_WORDS } from '../shared/wire/one-sided.js';
import { EngineLink, type ExposureSlot } from './engine-link.js';
import type { Settings } from './settings.js';
import { ShardThread } from './shard-thread.js';

export interface HostParts {
  readonly device: Device;
  readonly settings: Settings;
  readonly driver: Driver;
  readonly pool: FragmentPool;
  readonly poolBuffer: SharedArrayBuffer;
  readonly drops: Drops;
  /** The host owns it, once it has been made. */
  readonly station: Station | undefined;
  readonly owner: number;
  /** Called when its last link has gone. */
  readonly onIdle: () => void;
}

/** A link that has just been made. Its listener may hear from it before `attached` resolves, and may then send. */
export interface NewLink {
  readonly end: EngineLink;
  readonly attached: Promise<void>;
}

/** A shard's life on the engine thread: its memory, descriptors and worker, and the numbers of its links. */
export class ShardHost {
  /** Resolves when the worker has exited and all of the shard has been freed. */
  readonly finished: Promise<void>;
  /** It takes no new links. */
  isStopping = false;
  private readonly port: Port;
  private readonly thread: ShardThread;
  private readonly links = new Map<LinkId, EngineLink>();
  private readonly freeIds: LinkId[] = [];
  private readonly freeSlots: number[] = [];
  private slotCount = 0;
  private crash: ShardwireError | undefined = undefined;

  constructor(readonly parts: HostParts) {
    const { device, settings, driver, pool, poolBuffer, drops, owner } = parts;
    const { spinUs } = settings;
    const station = parts.station?.facts;
    const descriptors: number[] = [];
    const own = (result: number, what: string): number => descriptors[descriptors.push(checked(result, what)) - 1];
    try {
      const poller = own(addon.createPoller(), 'create a poller');
      const alarm = own(addon.createAlarm(), 'create a timer');
      checked(addon.addToPoller(poller, alarm, ALARM_TOKEN, false), 'poll a timer');
      const workerDoorbellFd = own(addon.createDoorbell(), 'create a doorbell');
      const shardParts = {
        device,
        pool,
        owner,
        poller,
        alarm,
        drops,
        station,
        spinUs,
        readerDoorbell: driver.doorbell,
      };
      const shardBuffer = Layout.allocate((layout) => new Shard(layout, shardParts));
      const shard = new Shard(new Layout(shardBuffer), shardParts);
      const readerDoorbell = { fd: driver.doorbell.fd, armed: driver.doorbell.armed };
      const task = {
        deviceKind: device.kind,
        shardBuffer,
        poolBuffer,
        dropsBuffer: drops.buffer,
        owner,
        poller,
        alarm,
        station,
        spinUs,
        workerDoorbellFd,
        readerDoorbell,
      };
      this.thread = new ShardThread(task);
      this.port = new Port(shard, {
        reader: Reader.Engine,
        driver,
        workerDoorbell: new Doorbell(workerDoorbellFd, shard.workerArmed),
        onCrash: settings.progress === 'auto' ? (error) => this.onCrash(error) : undefined,
      });
    } catch (error) {
      for (const fd of descriptors) addon.close(fd);
      throw error;
    }
    this.finished = this.thread.exited.then((death) => this.dismantle(this.crash ?? death, descriptors));
  }

  get linkCount(): number {
    return this.links.size;
  }

  /** Owns the endpoint if it returns. */
  addLink(owned: Endpoint, patience: Patience): NewLink {
    const endpoint = { ...owned, release: undefined };
    if (this.links.size === MAX_LINKS) {
      throw new ShardwireError('ERR_NO_RESOURCES', `A shard holds ${MAX_LINKS} links. Raise shardsPerDevice.`);
    }
    const id = this.freeIds.at(-1) ?? this.links.size;
    const end = new EngineLink(this.port, id, endpoint, {
      peerTimeoutMs: patience.ownMs,
      finish: () => this.tell((control) => control.finishLink(id)),
      startHub: (position, order) =>
        this.tell((control) =>
          control.startHub({ link: id, endpoint, peerTimeoutMs: patience.ownMs, position }, order),
        ),
      drop: () => this.dropLink(id, owned),
      expose: (grant) => this.expose(id, grant),
    });
    this.freeIds.pop();
    this.links.set(id, end);
    this.port.readers[id] = end;
    this.parts.driver.hold(1);
    const attached = this.thread
      .call((control) => control.addLink(id, endpoint, patience))
      .then((result) => {
        if (result < 0) throw systemError('ERR_INTERNAL', 'poll a link', errorName(result));
      });
    return { end, attached };
  }

  async stop(): Promise<void> {
    this.isStopping = true;
    await this.thread.stop();
    await this.finished;
  }

  private onCrash(error: ShardwireError): void {
    this.crash ??= error;
    void this.stop();
  }

  /** If the worker is gone, the shard's links are about to hear of it. */
  private tell(invoke: Parameters<ShardThread['call']>[0]): void {
    this.thread.call(invoke).catch(() => undefined);
  }

  private expose(link: LinkId, grant: RegionGrant): ExposureSlot {
    if (this.freeSlots.length === 0 && this.slotCount === MOST_EXPOSURES) {
      throw new ShardwireError('ERR_NO_RESOURCES', `A shard holds ${MOST_EXPOSURES} exposures. Revoke some first.`);
    }
    const { exposures } = this.port.shard;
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

  private async dropLink(id: LinkId, endpoint: Endpoint): Promise<void> {
    try {
      await this.thread.call((control) => control.dropLink(id));
      // The inbox may still name this link and hold its fragments.
      this.port.deliverAll();
    } catch {
      await this.finished;
    }
    this.port.shard.forget(id);
    this.port.reclaim(id);
    this.port.readers[id] = undefined;
    // It counts until then: memory that a window of its queue pair is bound to cannot be deregistered.
    await closeEndpoint(endpoint);
    this.links.delete(id);
    this.freeIds.push(id);
    this.parts.driver.hold(-1);
    if (this.links.size === 0) this.parts.onIdle();
  }

  private async dismantle(cause: ShardwireError, descriptors: readonly number[]): Promise<void> {
    this.isStopping = true;
    this.port.stopDriving();
    this.port.deliverAll();
    for (const end of this.links.values()) end.fail(cause);
    this.port.close();
    if (this.parts.station) await this.parts.station.close();
    this.parts.pool.reclaim(this.parts.owner);
    for (const fd of descriptors) addon.close(fd);
  }
}
