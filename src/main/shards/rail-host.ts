import { asShardwireError, ShardwireError } from '../../shared/base/errors.js';
import type { Endpoint } from '../../shared/devices/device.js';
import type { Patience } from '../../shared/link/heartbeat.js';
import type { LinkId } from '../../shared/link/link.js';
import { Reader } from '../../shared/shard/inbox.js';
import type { Failure, RailOrder } from '../../workers/control.js';
import type { EngineHost } from './engine-host.js';
import { handlesOf, type HostParts, ShardHost } from './shard-host.js';

/** Which rail shard a link belongs on. Each rail of a bond has another. */
export interface RailSeat {
  readonly bondHost: EngineHost;
  readonly index: number;
}

export interface NewRail {
  readonly attached: Promise<void>;
  /** Resolves when the rail has joined its bond. Rejects only once the link has been dropped. */
  readonly result: Promise<{ readonly closed: Promise<ShardwireError> }>;
  /** Resolves with the cause, once the link has been dropped. */
  readonly closed: Promise<ShardwireError>;
  /** Does nothing once the rail has joined. */
  abort(cause: Error): void;
}

/** A shard whose links are rails. A bonding shard's worker uses them, and the engine thread only owns them. */
export class RailHost extends ShardHost {
  private readonly bondThread: EngineHost['thread'];

  constructor(
    parts: HostParts,
    readonly seat: RailSeat,
  ) {
    const { bondHost } = seat;
    super(parts, bondHost.workerDoorbell);
    this.bondThread = bondHost.thread;
    bondHost.dependents.add(this);
    void this.finished.then(() => bondHost.dependents.delete(this));
    void this.bondThread.tell((control) => control.openRailShard(this.plan));
  }

  /** Owns the endpoint if it returns. */
  addRail(endpoint: Endpoint, patience: Patience, order: Omit<RailOrder, 'endpoint' | 'peerTimeoutMs'>): NewRail {
    const { bondThread } = this;
    const rail = { owner: this.parts.owner, link: this.nextLinkId() };
    const attached = this.attach(rail.link, endpoint, patience, Reader.Nobody);
    let abortion: Error | undefined;
    const proven = attached.then(async () => {
      if (abortion) throw abortion;
      const full = { ...order, endpoint: handlesOf(endpoint), peerTimeoutMs: patience.ownMs };
      const failure = await bondThread.call((control) => control.proveRail(rail, full));
      if (failure) throw errorOf(failure);
    });
    let isOver = false;
    const closed = proven
      .then(() => bondThread.call((control) => control.awaitRailEnd(rail)))
      .then(errorOf, (error: unknown) => asShardwireError(abortion ?? error))
      .then(async (cause) => {
        isOver = true;
        await this.dropLink(rail.link, endpoint);
        return cause;
      });
    const result = proven.then(
      () => ({ closed }),
      async () => Promise.reject(await closed),
    );
    const abort = (cause: Error): void => {
      abortion ??= cause;
      // Afterwards the link's number may be another's.
      if (!isOver) void bondThread.tell((control) => control.abortProof(rail));
    };
    return { attached, result, closed, abort };
  }

  protected forget(link: LinkId): Promise<void> {
    return this.bondThread.tell((control) => control.forgetRail({ owner: this.parts.owner, link }));
  }

  protected abandon({ code, message }: ShardwireError): Promise<void> {
    return this.bondThread.tell((control) => control.closeRailShard(this.parts.owner, { code, message }));
  }
}

function errorOf({ code, message }: Failure): ShardwireError {
  return new ShardwireError(code, message);
}
