import { asShardwireError, ShardwireError } from '../../shared/base/errors.js';
import type { Endpoint } from '../../shared/devices/device.js';
import type { Timeouts } from '../../shared/link/heartbeat.js';
import type { LinkId } from '../../shared/link/link.js';
import { ThreadRole } from '../../shared/shard/inbox.js';
import type { Failure, RailSpec } from '../../workers/control.js';
import type { EngineShard } from './engine-shard.js';
import { handlesOf, type ShardResources, ShardHandle } from './shard-handle.js';

/** Which rail shard a link belongs on. Each rail of a bond has its own. */
export interface RailSlot {
  readonly bondShard: EngineShard;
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
export class RailShardHandle extends ShardHandle {
  private readonly bondThread: EngineShard['thread'];

  constructor(
    resources: ShardResources,
    readonly slot: RailSlot,
  ) {
    const { bondShard } = slot;
    super(resources, bondShard.workerDoorbell);
    this.bondThread = bondShard.thread;
    bondShard.dependents.add(this);
    void this.finished.then(() => bondShard.dependents.delete(this));
    void this.bondThread.tell((control) => control.openRailShard(this.plan));
  }

  /** Owns the endpoint if it returns. */
  addRail(endpoint: Endpoint, timeouts: Timeouts, spec: Omit<RailSpec, 'endpoint' | 'peerTimeoutMs'>): NewRail {
    const { bondThread } = this;
    const rail = { owner: this.resources.owner, link: this.nextLinkId() };
    const attached = this.attach(rail.link, endpoint, timeouts, ThreadRole.Nobody);
    let abortCause: Error | undefined;
    const proven = attached.then(async () => {
      if (abortCause) throw abortCause;
      const full = { ...spec, endpoint: handlesOf(endpoint), peerTimeoutMs: timeouts.ownMs };
      const failure = await bondThread.call((control) => control.proveRail(rail, full));
      if (failure) throw errorOf(failure);
    });
    let isOver = false;
    const closed = proven
      .then(() => bondThread.call((control) => control.awaitRailEnd(rail)))
      .then(errorOf, (error: unknown) => asShardwireError(abortCause ?? error))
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
      abortCause ??= cause;
      // Afterwards the link's id may have been reused.
      if (!isOver) void bondThread.tell((control) => control.abortProof(rail));
    };
    return { attached, result, closed, abort };
  }

  protected forget(link: LinkId): Promise<void> {
    return this.bondThread.tell((control) => control.forgetRail({ owner: this.resources.owner, link }));
  }

  protected abandon({ code, message }: ShardwireError): Promise<void> {
    return this.bondThread.tell((control) => control.closeRailShard(this.resources.owner, { code, message }));
  }
}

function errorOf({ code, message }: Failure): ShardwireError {
  return new ShardwireError(code, message);
}
