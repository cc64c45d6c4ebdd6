import { throwLater } from '../shared/base/errors.js';
import type { LinkId } from '../shared/link/link.js';
import { addon } from '../shared/native/addon.js';
import type { Driver } from '../shared/shard/driver.js';
import { ThreadRole } from '../shared/shard/inbox.js';
import { LinkEnd } from '../shared/shard/link-end.js';
import { ShardClient } from '../shared/shard/shard-client.js';
import type { Shard } from '../shared/shard/shard.js';
import { Hub, type HubOrder } from '../shared/sharing/hub.js';
import type { MovedLink } from './control.js';

/** The shard's shared connections. For their links this worker is the application thread too. */
export class Hubs {
  private readonly hubs = new Map<LinkId, Hub>();
  private client: ShardClient | undefined = undefined;

  constructor(
    private readonly shard: Shard,
    private readonly driver: Driver,
  ) {}

  start({ link, endpoint, peerTimeoutMs, position }: MovedLink, order: HubOrder): void {
    const { shard, driver } = this;
    const client = (this.client ??= new ShardClient(shard, {
      reader: ThreadRole.Worker,
      driver,
      workerDoorbell: driver.doorbell,
    }));
    const finish = (): void => {
      shard.finishLink(link);
      driver.cycle.kick();
    };
    const drop = async (): Promise<void> => {
      // Not from within a delivery.
      await Promise.resolve();
      shard.dropLink(link);
      client.deliverAll();
      client.readers[link] = undefined;
    };
    const end = new LinkEnd(client, link, endpoint, { peerTimeoutMs, finish, drop }, position);
    client.readers[link] = end;
    this.hubs.set(link, new Hub(end, order, () => this.runRound()));
    shard.setLinkThread(link, ThreadRole.Worker);
  }

  /** Resolves when the link has no hub any more. */
  async stop(link: LinkId): Promise<void> {
    const hub = this.hubs.get(link);
    this.hubs.delete(link);
    hub?.abort();
    await hub?.finished;
  }

  private runRound(): void {
    try {
      this.shard.progress(addon.nowUs(), true);
    } catch (error) {
      // The shard's fault, and not the connection's: it ends the worker.
      throwLater(error);
    }
    this.driver.cycle.kick();
  }
}
