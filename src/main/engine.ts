import { setMaxListeners } from 'node:events';
import { checkDeadline, type Deadline, watchDeadline, withDefaultTimeout } from '../shared/base/deadline.js';
import { ShardwireError } from '../shared/base/errors.js';
import { noTraffic } from '../shared/channel/context.js';
import type {
  Connection,
  ConnectOptions,
  Engine,
  EngineOptions,
  EngineStats,
  Listener,
  ListenOptions,
  Region,
  Totals,
} from './api.js';
import type { Agreement, Manager } from './cm/agreement.js';
import { Dial } from './cm/dial.js';
import { SocketListener } from './cm/listener.js';
import { CLOSE_TIMEOUT_MS, EngineConnection } from './connection.js';
import { announceClose, announceOpen } from './diagnostics.js';
import type { Premises, Tenant } from './group/premises.js';
import { Paths } from './paths/cache.js';
import { OwnedRegion } from './region.js';
import { readSettings, type Settings } from './settings.js';
import { ShardSet } from './shards/shard-set.js';

/**
 * Shard workers start when a device is first used. Listeners, open connections and pending operations keep the
 * process alive; an engine with none of them does not.
 */
export async function createEngine(options?: EngineOptions): Promise<Engine> {
  const settings = readSettings(options);
  return new ShardedEngine(settings, await Paths.open(settings.paths));
}

export class ShardedEngine implements Engine {
  readonly #manager: Manager;
  readonly #listeners = new Set<SocketListener>();
  readonly #dials = new Set<Dial>();
  readonly #connections = new Set<EngineConnection>();
  readonly #tenants = new Set<Tenant>();
  /** Those that a tenant closes itself, once it has sent what it still holds. */
  readonly #tenantsConnections = new WeakSet<Connection>();
  readonly #regions = new Set<OwnedRegion>();
  readonly #pastTotals: Totals = { ...noTraffic(), creditStalls: 0 };
  /** Set by the first `close`. It resolves when the workers have stopped. */
  #stopped: Promise<void> | undefined;

  constructor(
    settings: Settings,
    readonly paths: Paths,
  ) {
    this.#manager = { settings, shards: new ShardSet(settings), paths, adopt: (agreement) => this.#adopt(agreement) };
  }

  async listen(options: ListenOptions, onConnection: (connection: Connection) => void): Promise<Listener> {
    this.#checkOpen('listen');
    const listener = new SocketListener(this.#manager, options, onConnection);
    this.#listeners.add(listener);
    void listener.finished.then(() => this.#listeners.delete(listener));
    return await listener.open();
  }

  async connect(address: string, options?: ConnectOptions): Promise<Connection> {
    this.#checkOpen('connect');
    const dial = new Dial(this.#manager, address, options);
    this.#dials.add(dial);
    void dial.finished.then(() => this.#dials.delete(dial));
    return await dial.connection;
  }

  allocate(byteLength: number): Region {
    this.#checkOpen('allocate');
    const region: OwnedRegion = new OwnedRegion(byteLength, () => this.#regions.delete(region));
    this.#regions.add(region);
    return region;
  }

  stats(): EngineStats {
    const { shards } = this.#manager;
    const totals = { ...this.#pastTotals };
    for (const connection of this.#connections) addTotals(totals, EngineConnection.counts(connection));
    return {
      ...totals,
      connections: this.#connections.size,
      fragmentsInUse: shards.fragmentsInUse,
      drops: shards.drops.read(),
      shards: shards.stats(),
    };
  }

  async close(options?: Deadline): Promise<void> {
    checkDeadline(options);
    const deadline = withDefaultTimeout(options, CLOSE_TIMEOUT_MS);
    if (deadline.signal) {
      // Every connection listens to it, which Node would take for a leak.
      deadline.signal = AbortSignal.any([deadline.signal]);
      setMaxListeners(0, deadline.signal);
    }
    const own = [...this.#connections].filter((connection) => !this.#tenantsConnections.has(connection));
    const closes = [...own, ...this.#tenants].map((each) => each.close(deadline));
    // A connection's own deadline has been set first, so it fires first and says what was not delivered.
    const stopWatching = watchDeadline(
      deadline,
      () => 'the engine to close',
      () => this.#giveUp(),
    );
    this.#stopped ??= this.#stop();
    const results = await Promise.allSettled([...closes, this.#stopped]);
    stopWatching();
    for (const result of results) if (result.status === 'rejected') throw result.reason;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // The causes stay available from each connection's `closed`.
    await this.close().catch(() => undefined);
  }

  /** What a group needs of the engine. */
  static premises(engine: ShardedEngine): Premises {
    return {
      manager: {
        ...engine.#manager,
        adopt: (agreement) => {
          const connection = engine.#adopt(agreement);
          engine.#tenantsConnections.add(connection);
          return connection;
        },
      },
      admit: (tenant) => {
        engine.#checkOpen('form a group');
        engine.#tenants.add(tenant);
        void tenant.finished.then(() => engine.#tenants.delete(tenant));
      },
    };
  }

  async #stop(): Promise<void> {
    const cause = new ShardwireError('ERR_CLOSED', 'The engine was closed.');
    for (const dial of this.#dials) dial.abort(cause);
    await Promise.all([
      this.paths.close(),
      ...[...this.#listeners].map((each) => each.close()),
      ...[...this.#dials, ...this.#tenants].map((each) => each.finished),
    ]);
    // These include any whose handshake was too far along to be stopped.
    await Promise.allSettled([...this.#connections].map((connection) => connection.close({ timeoutMs: Infinity })));
    await this.#manager.shards.stop();
    for (const region of this.#regions) region.orphan();
  }

  #giveUp(): void {
    for (const listener of this.#listeners) listener.abortHandshakes();
    for (const connection of this.#connections) connection.destroy();
  }

  #adopt(agreement: Agreement): Connection {
    const { settings } = this.#manager;
    const connection = new EngineConnection(agreement, settings.maxQueuedBytes, (cause) => {
      this.#connections.delete(connection);
      addTotals(this.#pastTotals, EngineConnection.counts(connection));
      announceClose(connection, cause);
    });
    this.#connections.add(connection);
    announceOpen(connection, agreement.isConnectingSide);
    return connection;
  }

  #checkOpen(verb: string): void {
    if (this.#stopped) throw new ShardwireError('ERR_CLOSED', `Cannot ${verb}: the engine was closed.`);
  }
}

function addTotals(total: Totals, part: Totals): void {
  total.messagesSent += part.messagesSent;
  total.messagesReceived += part.messagesReceived;
  total.bytesSent += part.bytesSent;
  total.bytesReceived += part.bytesReceived;
  total.creditStalls += part.creditStalls;
}
