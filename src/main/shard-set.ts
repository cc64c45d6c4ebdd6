import { closeEndpoint, type Device, type Endpoint } from '../shared/devices/device.js';
import { Drops } from '../shared/link/drops.js';
import { Layout } from '../shared/memory/layout.js';
import { FragmentPool } from '../shared/memory/pool.js';
import { Driver } from '../shared/shard/driver.js';
import type { Settings } from './settings.js';
import { type NewLink, ShardHost } from './shard-host.js';

/** An engine's shards and the pool that they share. A shard starts when its device is first used. */
export class ShardSet {
  readonly drops = new Drops();
  private readonly poolBuffer = FragmentPool.createBuffer();
  private readonly pool = new FragmentPool(new Layout(this.poolBuffer));
  private readonly driver = Driver.acquire();
  private readonly hosts = new Set<ShardHost>();

  constructor(private readonly settings: Settings) {}

  get deviceKinds(): string[] {
    return [...this.hosts].filter((host) => !host.isStopping).map((host) => host.parts.device.kind);
  }

  get fragmentsInUse(): number {
    return this.pool.countInUse();
  }

  /** Owns the endpoint, also if it throws. */
  addLink(device: Device, endpoint: Endpoint, peerTimeoutMs: number): NewLink {
    try {
      return this.hostFor(device).addLink(endpoint, { ownMs: this.settings.peerTimeoutMs, peerMs: peerTimeoutMs });
    } catch (error) {
      closeEndpoint(endpoint);
      throw error;
    }
  }

  /** Without links no thread touches the pool, so the pages that traffic has touched can go back. */
  trimIfIdle(): void {
    if ([...this.hosts].every((host) => host.linkCount === 0)) this.pool.trim();
  }

  async stop(): Promise<void> {
    await Promise.all([...this.hosts].map((host) => host.stop()));
    this.pool.trim();
    this.driver.release();
  }

  private hostFor(device: Device): ShardHost {
    const running = [...this.hosts].filter((host) => host.parts.device === device && !host.isStopping);
    const leastUsed = running.sort((a, b) => a.linkCount - b.linkCount).at(0);
    if (leastUsed && (leastUsed.linkCount === 0 || running.length === this.settings.shardsPerDevice)) return leastUsed;

    const { settings, driver, pool, poolBuffer, drops } = this;
    const host = new ShardHost({ device, settings, driver, pool, poolBuffer, drops, owner: this.nextOwner() });
    this.hosts.add(host);
    void host.finished.then(() => this.hosts.delete(host));
    return host;
  }

  private nextOwner(): number {
    const taken = new Set([...this.hosts].map((host) => host.parts.owner));
    let owner = 1;
    while (taken.has(owner)) owner++;
    return owner;
  }
}
