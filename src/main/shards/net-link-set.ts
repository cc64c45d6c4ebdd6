import { randomUUID } from 'node:crypto';
import { ShardwireError } from '../../shared/base/errors.js';
import { clearTimeout, monotonicMs, setTimeout } from '../../shared/base/timers.js';
import type { Device, Endpoint } from '../../shared/devices/device.js';
import { NetLink } from '../../shared/devices/index.js';
import { Drops } from '../../shared/link/drops.js';
import { type HeartbeatActions, HeartbeatMonitor, type Timeouts } from '../../shared/link/heartbeat.js';
import { LinkFailure, type LinkId, MAX_LINKS } from '../../shared/link/link.js';
import { Layout } from '../../shared/memory/layout.js';
import { needsAddon } from '../../shared/native/addon.js';
import { explainFailure } from '../../shared/shard/explain-failure.js';
import type { ShardStats } from '../api.js';
import { Bundles } from './bundles.js';

/** What stands for a `ShardSet` in an engine without the addon: its links, and their heartbeats. */
export class NetLinkSet implements HeartbeatActions {
  readonly id = randomUUID();
  readonly drops = new Drops();
  readonly fragmentsInUse = 0;
  readonly sharedBytes = 0;
  private readonly links = new Map<LinkId, NetLink>();
  private readonly freeIds: LinkId[] = [];
  private readonly bundles = new Bundles();
  private readonly heartbeats = new HeartbeatMonitor(
    new Layout(Layout.allocate((layout) => new HeartbeatMonitor(layout))),
  );
  private timer: NodeJS.Timeout | undefined = undefined;
  private timerMs = Infinity;

  stats(): ShardStats[] {
    return [];
  }

  checkRoomFor(): void {
    if (this.links.size < MAX_LINKS) return;
    throw new ShardwireError('ERR_NO_RESOURCES', `Without the addon, an engine holds ${MAX_LINKS} connections.`);
  }

  findHca(): never {
    throw needsAddon('RDMA');
  }

  /** Owns the endpoint, even if it throws. */
  addLink(
    device: Device,
    { netSocket, secrets }: Endpoint,
    timeouts: Timeouts,
    bundleName?: string,
  ): { end: NetLink; attached: Promise<void> } {
    const { links, heartbeats, bundles } = this;
    if (!netSocket) throw needsAddon(device.kind);
    if (links.size === MAX_LINKS) netSocket.destroy();
    this.checkRoomFor();
    const id = this.freeIds.pop() ?? links.size;
    const end = new NetLink(netSocket, secrets, {
      onHeard: () => heartbeats.heard(id),
      explain: (failure) => explainFailure(failure, device, timeouts.ownMs),
      onDropped: () => {
        heartbeats.remove(id);
        bundles.remove(id);
        links.delete(id);
        this.freeIds.push(id);
      },
    });
    links.set(id, end);
    heartbeats.add(id, { ...timeouts, bundle: bundleName ? bundles.add(id, bundleName) : undefined });
    if (heartbeats.periodMs < this.timerMs) this.sweep();
    return { end, attached: Promise.resolve() };
  }

  stop(): Promise<void> {
    clearTimeout(this.timer);
    return Promise.resolve();
  }

  heartbeatDue(id: LinkId): void {
    this.links.get(id)?.sendHeartbeat();
  }

  onPeerTimeout(id: LinkId): void {
    this.links.get(id)?.lose(LinkFailure.Silent);
  }

  private sweep(): void {
    const { heartbeats } = this;
    for (const [id, link] of this.links) if (link.isBehind) heartbeats.heard(id);
    heartbeats.sweep((1000 * monotonicMs()) | 0, this);
    clearTimeout(this.timer);
    this.timerMs = heartbeats.periodMs;
    if (this.timerMs < Infinity) this.timer = setTimeout(() => this.sweep(), this.timerMs).unref();
  }
}
