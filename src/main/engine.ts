import { checkDeadline, type Deadline, watchDeadline, withDefaultTimeout } from '../shared/base/deadline.js';
import { ShardwireError } from '../shared/base/errors.js';
import { noTraffic } from '../shared/channel/context.js';
import type { DeliveryReport } from '../shared/channel/delivery-failures.js';
import { hasAddon, requireAddon } from '../shared/native/addon.js';
import type {
  Client,
  ClientOptions,
  Connection,
  ConnectOptions,
  Engine,
  EngineOptions,
  EngineStats,
  Listener,
  ListenOptions,
  Load,
  Region,
  Totals,
} from './api.js';
import type { Publisher, PublisherOptions } from '../shared/channel/publishing/api.js';
import { StreamPublisher } from '../shared/channel/publishing/publisher.js';
import { BalancingClient } from './client/client.js';
import type { HandshakeResult, HandshakeContext } from './cm/transport-parameters.js';
import { checkServername, PendingConnect } from './cm/pending-connect.js';
import { SocketListener } from './cm/listener.js';
import { CLOSE_TIMEOUT_MS, type CloseResult, EngineConnection, explainUndelivered } from './connection.js';
import { publishClose, publishOpen } from './diagnostics.js';
import { admitFallback } from './fallback.js';
import { PathHistory } from './cm/path-history.js';
import type { GroupContext, EngineMember } from './group/context.js';
import { Paths } from './paths/cache.js';
import { OwnedRegion } from './regions/region.js';
import { readSettings, type Settings } from './settings.js';
import { NetLinkSet } from './shards/net-link-set.js';
import { ShardSet } from './shards/shard-set.js';

/** Beyond this many, a delivery failure is kept as a copy, which no call on its connection can clear. */
const MAX_PAST_REPORTS = 1024;

/**
 * Creates an engine. Shard workers start when a device is first used. Listeners, open connections and pending
 * operations keep the process alive; an engine with none of them does not.
 */
export async function createEngine(options?: EngineOptions): Promise<Engine> {
  const settings = readSettings(options);
  if (!hasAddon) admitFallback(settings);
  return new ShardedEngine(settings, await Paths.open(settings.paths));
}

/** The engine: it owns the shards, and tracks listeners, connections, groups and regions in order to close them. */
export class ShardedEngine implements Engine {
  readonly #context: HandshakeContext;
  readonly #listeners = new Set<SocketListener>();
  readonly #pendingConnects = new Set<PendingConnect>();
  readonly #connections = new Set<EngineConnection>();
  readonly #clients = new Set<BalancingClient>();
  readonly #groups = new Set<EngineMember>();
  /** Connections that a group closes itself, once it has sent what it still holds. */
  readonly #groupConnections = new WeakSet<Connection>();
  readonly #regions = new Set<OwnedRegion>();
  readonly #pastTotals: Totals = {
    ...noTraffic(),
    creditStalls: 0,
    streamResets: 0,
    requestsSent: 0,
    requestsFailed: 0,
    requestsServed: 0,
  };
  /** Of closed connections that this engine initiated. A call on one of their streams may still report the failure. */
  #pastReports: DeliveryReport[] = [];
  #isDisposed = false;
  /** Set by the first `close`. It resolves when the workers have stopped, with the results of late connections. */
  #stopped: Promise<(CloseResult | undefined)[]> | undefined;

  constructor(
    settings: Settings,
    readonly paths: Paths,
  ) {
    this.#context = {
      settings,
      shards: hasAddon ? new ShardSet(settings) : new NetLinkSet(),
      paths,
      pathHistory: new PathHistory(),
      adopt: (established) => this.#adopt(established),
    };
  }

  async listen(options: ListenOptions, onConnection: (connection: Connection) => void): Promise<Listener> {
    this.#checkOpen('listen');
    const listener = new SocketListener(this.#context, options, onConnection);
    this.#listeners.add(listener);
    void listener.finished.then(() => this.#listeners.delete(listener));
    return await listener.open();
  }

  async connect(address: string, options?: ConnectOptions): Promise<Connection> {
    this.#checkOpen('connect');
    const attempt = new PendingConnect(this.#context, address, options);
    this.#pendingConnects.add(attempt);
    void attempt.finished.then(() => this.#pendingConnects.delete(attempt));
    return await attempt.connection;
  }

  client(addresses: string | readonly string[], options?: ClientOptions): Client {
    this.#checkOpen('make a client');
    const { settings } = this.#context;
    const context = {
      maxQueuedBytes: settings.maxQueuedBytes,
      hasCertificates: settings.certificates !== undefined,
      checkServername: (given: unknown) => void checkServername(given, settings),
      connect: (address: string, own: ConnectOptions) => this.connect(address, own),
    };
    const client = new BalancingClient(context, addresses, options);
    this.#clients.add(client);
    void BalancingClient.finished(client).then(() => this.#clients.delete(client));
    return client;
  }

  publisher(options?: PublisherOptions): Publisher {
    this.#checkOpen('make a publisher');
    return new StreamPublisher(this.#context.settings.maxQueuedBytes, options);
  }

  allocate(byteLength: number): Region {
    this.#checkOpen('allocate');
    requireAddon('A region');
    const region: OwnedRegion = new OwnedRegion(byteLength, () => this.#regions.delete(region));
    this.#regions.add(region);
    return region;
  }

  stats(): EngineStats {
    const { shards } = this.#context;
    const totals = { ...this.#pastTotals };
    const load: Load = { openStreams: 0, queuedBytes: 0, unreadBytes: 0 };
    for (const connection of this.#connections) {
      const counts = EngineConnection.counts(connection);
      addTo(totals, counts);
      addTo(load, counts);
    }
    return {
      ...totals,
      ...load,
      connections: this.#connections.size,
      fragmentsInUse: shards.fragmentsInUse,
      sharedMemoryBytes: shards.sharedBytes,
      drops: shards.drops.read(),
      shards: shards.stats(),
    };
  }

  async close(options?: Deadline): Promise<void> {
    checkDeadline(options);
    const { failures, reports } = await this.#shutDown(options);
    const failure = [...failures, ...reports.map(explainUndelivered)].find(Boolean);
    for (const report of reports) report.clear();
    this.#pastReports = [];
    if (failure) throw failure;
  }

  /** It may run after a throw, so it finishes no stream. Causes stay available from each connection's `closed`. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.#isDisposed ||= !this.#stopped;
    if (this.#isDisposed) for (const connection of this.#connections) EngineConnection.finishNothing(connection);
    await this.#shutDown(undefined);
  }

  async #shutDown(
    options: Deadline | undefined,
  ): Promise<{ failures: (Error | undefined)[]; reports: DeliveryReport[] }> {
    const deadline = withDefaultTimeout(options, CLOSE_TIMEOUT_MS);
    const own = [...this.#connections].filter((connection) => !this.#groupConnections.has(connection));
    const closes = this.#closeInOrder(own, deadline);
    const leaves = [...this.#groups].map((group) =>
      group.close(deadline).then(
        () => undefined,
        (error: unknown) => error as Error,
      ),
    );
    // Each connection's deadline was set earlier, so it fires first and says what was not delivered.
    const stopWatching = watchDeadline(
      deadline,
      () => 'the engine to close',
      () => this.#giveUp(),
    );
    this.#stopped ??= this.#stop(new Set(own));
    const all = Promise.all([closes, this.#stopped, Promise.all(leaves)]);
    const [early, late, groupFailures] = await all.finally(stopWatching);
    const results = [...early, ...late.splice(0)].filter((result) => result !== undefined);
    return {
      failures: [...results.map(({ failure }) => failure), ...groupFailures],
      reports: [...results.map(({ deliveryFailures }) => deliveryFailures), ...this.#pastReports],
    };
  }

  /** The handlers of accepted connections may call other services, so the connections to those stay until they have answered. */
  async #closeInOrder(connections: EngineConnection[], deadline: Deadline): Promise<(CloseResult | undefined)[]> {
    const close = (each: EngineConnection): Promise<CloseResult | undefined> =>
      EngineConnection.closeWithEngine(each, deadline);
    const accepted = connections.filter((each) => !EngineConnection.isConnectingSide(each));
    const closes = accepted.map(close);
    const drains = accepted.map((each) => EngineConnection.draining(each)).filter((each) => each !== undefined);
    if (drains.length > 0) await Promise.all(drains);
    for (const client of this.#clients) void BalancingClient.stop(client, deadline);
    const made = connections.filter((each) => EngineConnection.isConnectingSide(each));
    return await Promise.all([...closes, ...made.map(close)]);
  }

  /** What a group needs of the engine. */
  static groupContext(engine: ShardedEngine): GroupContext {
    return {
      handshakeContext: {
        ...engine.#context,
        adopt: (established) => {
          const connection = engine.#adopt(established);
          engine.#groupConnections.add(connection);
          return connection;
        },
      },
      admit: (group) => {
        engine.#checkOpen('form a group');
        engine.#groups.add(group);
        void group.finished.then(() => engine.#groups.delete(group));
      },
    };
  }

  async #stop(closing: ReadonlySet<Connection>): Promise<(CloseResult | undefined)[]> {
    const cause = new ShardwireError('ERR_CLOSED', 'The engine was closed.');
    for (const attempt of this.#pendingConnects) attempt.abort(cause);
    await Promise.all([
      this.paths.close(),
      ...[...this.#listeners].map((each) => each.close()),
      ...[...this.#pendingConnects, ...this.#groups].map((each) => each.finished),
    ]);
    // These include any whose handshake was too far along to be stopped.
    const late = [...this.#connections].filter((connection) => !closing.has(connection));
    const results = await Promise.all(
      late.map(async (connection) => {
        const result = await EngineConnection.closeWithEngine(connection, { timeoutMs: Infinity });
        return this.#groupConnections.has(connection) ? undefined : result;
      }),
    );
    await Promise.all([...closing].map(({ closed }) => closed));
    await this.#context.shards.stop();
    for (const region of this.#regions) region.orphan();
    return results;
  }

  #giveUp(): void {
    for (const listener of this.#listeners) listener.abortHandshakes();
    const cause = new ShardwireError('ERR_CLOSED', "The engine's close ran out of time, or was aborted.");
    for (const connection of this.#connections) EngineConnection.fail(connection, cause);
  }

  #adopt(established: HandshakeResult): Connection {
    const { settings } = this.#context;
    const connection = new EngineConnection(established, settings, (cause) => {
      this.#connections.delete(connection);
      addTo(this.#pastTotals, EngineConnection.counts(connection));
      if (!this.#groupConnections.has(connection)) this.#keepReport(EngineConnection.reportForEngine(connection));
      publishClose(connection, cause);
    });
    this.#connections.add(connection);
    if (this.#isDisposed) EngineConnection.finishNothing(connection);
    publishOpen(connection, established.isConnectingSide);
    return connection;
  }

  #keepReport(deliveryFailures: DeliveryReport | undefined): void {
    if (!deliveryFailures?.unreported) return;
    this.#pastReports = this.#pastReports.filter(({ unreported }) => unreported);
    if (this.#pastReports.length < MAX_PAST_REPORTS) this.#pastReports.push(deliveryFailures);
    else this.#pastReports[0] = { unreported: deliveryFailures.unreported, clear: () => undefined };
  }

  #checkOpen(verb: string): void {
    if (this.#stopped) throw new ShardwireError('ERR_CLOSED', `Cannot ${verb}: the engine was closed.`);
  }
}

function addTo<Key extends string>(sums: Record<Key, number>, part: Record<NoInfer<Key>, number>): void {
  for (const key in sums) sums[key] += part[key];
}
