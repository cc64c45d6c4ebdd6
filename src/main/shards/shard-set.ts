import { randomUUID } from 'node:crypto';
import { ShardwireError } from '../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../shared/base/timers.js';
import { closeEndpoint, type Device, type Endpoint, type Station } from '../../shared/devices/device.js';
import { Drops } from '../../shared/link/drops.js';
import { Layout } from '../../shared/memory/layout.js';
import { FragmentPool } from '../../shared/memory/pool.js';
import { Driver } from '../../shared/shard/driver.js';
import type { ShardStats } from '../api.js';
import type { Settings } from '../settings.js';
import { EngineHost, type NewLink } from './engine-host.js';
import { requireRoomForShard, reservePool } from './footprint.js';
import { type NewRail, RailHost, type RailSeat } from './rail-host.js';
import type { HostParts, ShardHost } from './shard-host.js';

/** How long after the last link the pool's pages go back to the system. */
const TRIM_DELAY_MS = 500;

/** What a shard is for. */
interface Purpose {
  readonly device: Device;
  readonly isBonding?: boolean;
  readonly seat?: RailSeat;
}

/** An engine's shards and the pool that they share. A shard starts when its device is first used. */
export class ShardSet {
  /** Tells this engine from any other. */
  readonly id = randomUUID();
  readonly drops = new Drops();
  /** Until it has stopped, so that whoever keeps a closed engine does not keep its address space. */
  private memory: Pick<HostParts, 'pool' | 'poolBuffer'> | undefined = openPool();
  private fragmentsLeft = 0;
  private readonly driver = Driver.acquire();
  private readonly hosts = new Set<ShardHost>();
  /** Stations are looked for one at a time, so that those who come together share a new one. */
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

  /** Throws if a new link of that device would find no shard or no fragment, or take the last from those that are open. */
  checkRoomFor(device: Device): void {
    if (![...this.hosts].some(({ parts, isStopping }) => parts.device === device && !isStopping))
      requireRoomForShard(device.kind);
    if (device.openMemory || !this.memory?.pool.isNearlyExhausted) return;
    const problem = 'Cannot take another connection: the fragments are held by thousands whose peers do not read.';
    throw new ShardwireError('ERR_NO_RESOURCES', problem);
  }

  findStation<S extends Station>(purpose: Purpose, name: string, open: () => Promise<S>): Promise<S> {
    const search = this.latestSearch.then(async () => {
      const known = this.reusableHost(purpose, name)?.parts.station;
      if (known) return known as S;
      const station = await open();
      try {
        this.startHost(purpose, station);
      } catch (error) {
        await station.close();
        throw error;
      }
      return station;
    });
    this.latestSearch = search.catch(() => undefined);
    return search;
  }

  /** This and `addRail` own the endpoint, also if they throw. */
  addLink(device: Device, ...link: Parameters<EngineHost['addLink']>): NewLink {
    return this.place({ device }, link[0], (host) => ofClass(EngineHost, host).addLink(...link));
  }

  addRail(purpose: Required<Pick<Purpose, 'device' | 'seat'>>, ...rail: Parameters<RailHost['addRail']>): NewRail {
    return this.place(purpose, rail[0], (host) => ofClass(RailHost, host).addRail(...rail));
  }

  /** For a new bond. */
  findBondHost(device: Device): EngineHost {
    return ofClass(EngineHost, this.hostFor({ device, isBonding: true }, undefined));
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
    for (const host of this.hosts) host.parts.station?.letGoOfPool();
    this.memory?.pool.trim();
  }

  private place<T>(purpose: Purpose, endpoint: Endpoint, add: (host: ShardHost) => T): T {
    try {
      return add(this.hostFor(purpose, endpoint.station));
    } catch (error) {
      void closeEndpoint(endpoint);
      throw error;
    }
  }

  private hostFor(purpose: Purpose, station: number | undefined): ShardHost {
    if (station === undefined) return this.reusableHost(purpose) ?? this.startHost(purpose);
    const host = [...this.hosts].find(({ parts, isStopping }) => parts.station?.facts.id === station && !isStopping);
    if (host) return host;
    throw shardHasStopped(purpose);
  }

  /** Undefined if a new one is due. */
  private reusableHost(purpose: Purpose, stationName?: string): ShardHost | undefined {
    const alike = [...this.hosts].filter((host) => serves(host, purpose) && host.parts.station?.name === stationName);
    // A station breaks all its links as it breaks.
    for (const host of alike) if (host.parts.station?.facts.isBroken[0] && !host.isStopping) void host.stop();
    const running = alike.filter((host) => !host.isStopping);
    const leastUsed = running.sort((a, b) => a.linkCount - b.linkCount).at(0);
    // Rails are spread by their bonds, since each bonding shard has rail shards of its own.
    const mostHosts = purpose.seat ? 1 : this.settings.shardsPerDevice;
    return leastUsed?.linkCount === 0 || running.length >= mostHosts ? leastUsed : undefined;
  }

  private startHost(purpose: Purpose, station?: Station): ShardHost {
    const { device, isBonding = false, seat } = purpose;
    const { settings, driver, memory, drops } = this;
    if (!memory || seat?.bondHost.isStopping) throw shardHasStopped(purpose);
    const parts: HostParts = {
      device,
      isBonding,
      carriesRails: seat !== undefined,
      settings,
      driver,
      ...memory,
      drops,
      station,
      owner: this.nextOwner(),
      onIdle: () => this.trimLater(),
    };
    const host = seat ? new RailHost(parts, seat) : new EngineHost(parts);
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

function openPool(): Pick<HostParts, 'pool' | 'poolBuffer'> {
  const poolBuffer = reservePool();
  return { poolBuffer, pool: new FragmentPool(new Layout(poolBuffer)) };
}

function serves(host: ShardHost, { device, isBonding = false, seat }: Purpose): boolean {
  const taken = host instanceof RailHost ? host.seat : undefined;
  const isAtSeat = taken?.bondHost === seat?.bondHost && taken?.index === seat?.index;
  return host.parts.device === device && host.parts.isBonding === isBonding && isAtSeat;
}

function shardHasStopped({ device }: Purpose): ShardwireError {
  return new ShardwireError('ERR_UNREACHABLE', `The ${device.kind} shard has stopped.`);
}

function ofClass<H extends ShardHost>(Host: new (...parts: never[]) => H, host: ShardHost): H {
  if (host instanceof Host) return host;
  throw new Error('A link has come to the wrong kind of shard.');
}
