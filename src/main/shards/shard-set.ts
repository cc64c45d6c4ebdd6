import { randomUUID } from 'node:crypto';
import { ShardwireError } from '../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../shared/base/timers.js';
import { closeEndpoint, type Device, type Endpoint, type HcaContext } from '../../shared/devices/device.js';
import { Drops } from '../../shared/link/drops.js';
import { Layout } from '../../shared/memory/layout.js';
import { FragmentPool } from '../../shared/memory/pool.js';
import { Driver } from '../../shared/shard/driver.js';
import type { ShardStats } from '../api.js';
import type { Settings } from '../settings.js';
import { EngineShard, type NewLink } from './engine-shard.js';
import { requireRoomForShard, reservePool } from './footprint.js';
import { type NewRail, RailShardHandle, type RailSlot } from './rail-shard-handle.js';
import type { ShardResources, ShardHandle } from './shard-handle.js';

/** How long after the last link the pool's pages go back to the system. */
const TRIM_DELAY_MS = 500;

/** What a shard is for. */
interface Purpose {
  readonly device: Device;
  readonly isBonding?: boolean;
  readonly slot?: RailSlot;
}

/** An engine's shards and the pool that they share. A shard starts when its device is first used. */
export class ShardSet {
  /** Distinguishes this engine from any other. */
  readonly id = randomUUID();
  readonly drops = new Drops();
  /** Cleared on stop, so that a reference to a closed engine does not keep its address space. */
  private memory: Pick<ShardResources, 'pool' | 'poolBuffer'> | undefined = openPool();
  private fragmentsLeft = 0;
  private readonly driver = Driver.acquire();
  private readonly hosts = new Set<ShardHandle>();
  /** HCA lookups run one at a time, so that concurrent handshakes share a new context. */
  private latestSearch: Promise<unknown> = Promise.resolve();
  private trimTimer: NodeJS.Timeout | undefined = undefined;

  constructor(private readonly settings: Settings) {}

  /** A bonding shard has no device of its own. */
  stats(): ShardStats[] {
    const running = [...this.hosts].filter(({ isStopping, parts }) => !isStopping && !parts.isBonding);
    return running.map((host) => host.stats());
  }

  get fragmentsInUse(): number {
    return this.memory?.pool.countInUse() ?? this.fragmentsLeft;
  }

  /**
   * Throws if a new link of that device would find no shard or fragment, or would starve the open links of fragments.
   */
  checkRoomFor(device: Device): void {
    if (![...this.hosts].some(({ parts, isStopping }) => parts.device === device && !isStopping))
      requireRoomForShard(device.kind);
    if (device.openMemory || !this.memory?.pool.isNearlyExhausted) return;
    const problem = 'Cannot take another connection: the fragments are held by thousands whose peers do not read.';
    throw new ShardwireError('ERR_NO_RESOURCES', problem);
  }

  findHca<S extends HcaContext>(purpose: Purpose, name: string, open: () => Promise<S>): Promise<S> {
    const search = this.latestSearch.then(async () => {
      const known = this.reusableHost(purpose, name)?.parts.hca;
      if (known) return known as S;
      const hca = await open();
      try {
        this.startHost(purpose, hca);
      } catch (error) {
        await hca.close();
        throw error;
      }
      return hca;
    });
    this.latestSearch = search.catch(() => undefined);
    return search;
  }

  /** This and `addRail` own the endpoint, even if they throw. */
  addLink(device: Device, ...link: Parameters<EngineShard['addLink']>): NewLink {
    return this.place({ device }, link[0], (host) => ofClass(EngineShard, host).addLink(...link));
  }

  addRail(
    purpose: Required<Pick<Purpose, 'device' | 'slot'>>,
    ...rail: Parameters<RailShardHandle['addRail']>
  ): NewRail {
    return this.place(purpose, rail[0], (host) => ofClass(RailShardHandle, host).addRail(...rail));
  }

  /** For a new bond. */
  findBondShard(device: Device): EngineShard {
    return ofClass(EngineShard, this.hostFor({ device, isBonding: true }, undefined));
  }

  async stop(): Promise<void> {
    await Promise.all([...this.hosts].map((host) => host.stop()));
    clearTimeout(this.trimTimer);
    this.fragmentsLeft = this.fragmentsInUse;
    this.memory?.pool.trim();
    this.memory = undefined;
    this.driver.release();
  }

  private trimLater(): void {
    this.trimTimer ??= setTimeout(() => this.trimIfIdle(), TRIM_DELAY_MS).unref();
    this.trimTimer.refresh();
  }

  /** Without links no thread touches the pool, so the pages that traffic has touched can go back. */
  private trimIfIdle(): void {
    if ([...this.hosts].some((host) => host.linkCount > 0 || host.isStopping)) return;
    for (const host of this.hosts) host.parts.hca?.letGoOfPool();
    this.memory?.pool.trim();
  }

  private place<T>(purpose: Purpose, endpoint: Endpoint, add: (host: ShardHandle) => T): T {
    try {
      return add(this.hostFor(purpose, endpoint.hca));
    } catch (error) {
      void closeEndpoint(endpoint);
      throw error;
    }
  }

  private hostFor(purpose: Purpose, hca: number | undefined): ShardHandle {
    if (hca === undefined) return this.reusableHost(purpose) ?? this.startHost(purpose);
    const host = [...this.hosts].find(({ parts, isStopping }) => parts.hca?.info.id === hca && !isStopping);
    if (host) return host;
    throw shardHasStopped(purpose);
  }

  /** Undefined if a new shard should be started. */
  private reusableHost(purpose: Purpose, hcaName?: string): ShardHandle | undefined {
    const alike = [...this.hosts].filter((host) => serves(host, purpose) && host.parts.hca?.name === hcaName);
    // A broken HCA context has broken all its links.
    for (const host of alike) if (host.parts.hca?.info.isBroken[0] && !host.isStopping) void host.stop();
    const running = alike.filter((host) => !host.isStopping);
    const leastLoaded = running.sort((a, b) => a.linkCount - b.linkCount).at(0);
    // Rails are spread by their bonds, since each bonding shard has rail shards of its own.
    const maxHosts = purpose.slot ? 1 : this.settings.shardsPerDevice;
    return leastLoaded?.linkCount === 0 || running.length >= maxHosts ? leastLoaded : undefined;
  }

  private startHost(purpose: Purpose, hca?: HcaContext): ShardHandle {
    const { device, isBonding = false, slot } = purpose;
    const { settings, driver, memory, drops } = this;
    if (!memory || slot?.bondShard.isStopping) throw shardHasStopped(purpose);
    const parts: ShardResources = {
      device,
      isBonding,
      carriesRails: slot !== undefined,
      settings,
      driver,
      ...memory,
      drops,
      hca,
      owner: this.nextOwner(),
      onIdle: () => this.trimLater(),
    };
    const host = slot ? new RailShardHandle(parts, slot) : new EngineShard(parts);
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

function openPool(): Pick<ShardResources, 'pool' | 'poolBuffer'> {
  const poolBuffer = reservePool();
  return { poolBuffer, pool: new FragmentPool(new Layout(poolBuffer)) };
}

function serves(host: ShardHandle, { device, isBonding = false, slot }: Purpose): boolean {
  const taken = host instanceof RailShardHandle ? host.slot : undefined;
  const isInSlot = taken?.bondShard === slot?.bondShard && taken?.index === slot?.index;
  return host.parts.device === device && host.parts.isBonding === isBonding && isInSlot;
}

function shardHasStopped({ device }: Purpose): ShardwireError {
  return new ShardwireError('ERR_UNREACHABLE', `The ${device.kind} shard has stopped.`);
}

function ofClass<H extends ShardHandle>(Host: new (...parts: never[]) => H, host: ShardHandle): H {
  if (host instanceof Host) return host;
  throw new Error('A link has come to the wrong kind of shard.');
}
