import { ShardwireError } from '../shared/base/errors.js';
import { closeEndpoint, type Device, type Endpoint, type Station } from '../shared/devices/device.js';
import { Drops } from '../shared/link/drops.js';
import { Layout } from '../shared/memory/layout.js';
import { FragmentPool } from '../shared/memory/pool.js';
import { Driver } from '../shared/shard/driver.js';
import type { Settings } from './settings.js';
import { type NewLink, ShardHost } from './shard-host.js';

/** How long after the last link the pool's pages go back to the system. */
const TRIM_DELAY_MS = 500;

/** An engine's shards and the pool that they share. A shard starts when its device is first used. */
export class ShardSet {
  readonly drops = new Drops();
  private readonly poolBuffer = FragmentPool.createBuffer();
  private readonly pool = new FragmentPool(new Layout(this.poolBuffer));
  private readonly driver = Driver.acquire();
  private readonly hosts = new Set<ShardHost>();
  /** Stations are looked for one at a time, so that those who come together share a new one. */
  private latestSearch: Promise<unknown> = Promise.resolve();
  private trimTimer: NodeJS.Timeout | undefined = undefined;

  constructor(private readonly settings: Settings) {}

  get deviceKinds(): string[] {
    return [...this.hosts].filter((host) => !host.isStopping).map((host) => host.parts.device.kind);
  }

  get fragmentsInUse(): number {
    return this.pool.countInUse();
  }

  findStation<S extends Station>(device: Device, name: string, open: () => Promise<S>): Promise<S> {
    const search = this.latestSearch.then(async () => {
      const known = this.reusableHost(device, name)?.parts.station;
      if (known) return known as S;
      const station = await open();
      try {
        this.startHost(device, station);
      } catch (error) {
        await station.close();
        throw error;
      }
      return station;
    });
    this.latestSearch = search.catch(() => undefined);
    return search;
  }

  /** Owns the endpoint, also if it throws. */
  addLink(device: Device, endpoint: Endpoint, peerMs: number, firstMs: number | undefined): NewLink {
    try {
      return this.hostFor(device, endpoint).addLink(endpoint, { ownMs: this.settings.peerTimeoutMs, peerMs, firstMs });
    } catch (error) {
      void closeEndpoint(endpoint);
      throw error;
    }
  }

  async stop(): Promise<void> {
    await Promise.all([...this.hosts].map((host) => host.stop()));
    clearTimeout(this.trimTimer);
    this.pool.trim();
    this.driver.release();
  }

  private trimLater(): void {
    this.trimTimer ??= setTimeout(() => this.trimIfIdle(), TRIM_DELAY_MS).unref();
    this.trimTimer.refresh();
  }

  /** Without links no thread touches the pool, so the pages that traffic has touched can go back. */
  private trimIfIdle(): void {
    if ([...this.hosts].some((host) => host.linkCount > 0 || host.isStopping)) return;
    for (const host of this.hosts) host.parts.station?.letGoOfPool();
    this.pool.trim();
  }

  private hostFor(device: Device, { station }: Endpoint): ShardHost {
    if (station === undefined) return this.reusableHost(device) ?? this.startHost(device);
    const host = [...this.hosts].find(({ parts, isStopping }) => parts.station?.facts.id === station && !isStopping);
    if (host) return host;
    throw new ShardwireError('ERR_UNREACHABLE', `The ${device.kind} shard has stopped.`);
  }

  /** Undefined if a new one is due. */
  private reusableHost(device: Device, stationName?: string): ShardHost | undefined {
    const alike = [...this.hosts].filter(({ parts }) => parts.device === device && parts.station?.name === stationName);
    // A station breaks all its links as it breaks.
    for (const host of alike) if (host.parts.station?.facts.isBroken[0] && !host.isStopping) void host.stop();
    const running = alike.filter((host) => !host.isStopping);
    const leastUsed = running.sort((a, b) => a.linkCount - b.linkCount).at(0);
    return leastUsed?.linkCount === 0 || running.length >= this.settings.shardsPerDevice ? leastUsed : undefined;
  }

  private startHost(device: Device, station?: Station): ShardHost {
    const { settings, driver, pool, poolBuffer, drops } = this;
    const host = new ShardHost({
      device,
      settings,
      driver,
      pool,
      poolBuffer,
      drops,
      station,
      owner: this.nextOwner(),
      onIdle: () => this.trimLater(),
    });
    this.hosts.add(host);
    void host.finished.then(() => {
      this.hosts.delete(host);
      this.trimLater();
    });
    return host;
  }

  private nextOwner(): number {
    const taken = new Set([...this.hosts].map((host) => host.parts.owner));
    let owner = 1;
    while (taken.has(owner)) owner++;
    return owner;
  }
}
