import { randomBytes } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import { isIP } from 'node:net';
import {
  checkDeadline,
  type Deadline,
  unlessAborted,
  watchDeadline,
  withDefaultTimeout,
} from '../../shared/base/deadline.js';
import { Deferred } from '../../shared/base/deferred.js';
import { invalidArgument, messageOf, ShardwireError } from '../../shared/base/errors.js';
import { pmiError } from '../../shared/wire/pmi.js';
import { PORT_TOKEN_BYTES, type PortName, readPortName, writePortName } from '../../shared/wire/port-name.js';
import type { Engine } from '../api.js';
import { isLoopback } from '../cm/address.js';
import { addressesOf } from '../cm/happy-eyeballs.js';
import { requireTls } from '../cm/tls-session.js';
import { type Credentials, hasCredentials } from '../credentials.js';
import { ShardedEngine } from '../engine.js';
import type { Group } from './api.js';
import { BootstrapClient } from './bootstrap/client.js';
import { type Bootstrap, form, type Formed } from './bootstrap/form.js';
import { BootstrapServer } from './bootstrap/server.js';
import { inEveryZone, isOwnHost, LOOPBACK, ownHosts, targetOf } from './bootstrap/hosts.js';
import { type Launch, type PmiEndpoint, readLaunch, readPmiEndpoint } from './bootstrap/launcher.js';
import { PmiClient } from './bootstrap/pmi.js';
import { MeshGroup } from './group.js';
import { Mesh } from './mesh.js';
import { deriveSecret, type GroupContext } from './context.js';
import { RankMap } from './rank-map.js';

const JOIN_TIMEOUT_MS = 120_000;

/** Rank 0's address from PMI. Later joins reuse it, since PMI can be used only once. */
let pmiPortName: PortName | undefined;
/** The rank and size from PMI_PORT, kept for the same reason. */
let pmiIdentity: NodeJS.ProcessEnv | undefined;
/** This process's latest bootstrap server, by port. The next join as rank 0 needs that port. */
const bootstrapServers = new Map<number, BootstrapServer>();

/**
 * Joins the ranks that a launcher started (mpiexec, srun, RANK/WORLD_SIZE/MASTER_ADDR); alone, a group of one.
 * Default deadline 120 s.
 */
export async function joinGroup(engine: Engine, options?: Deadline): Promise<Group> {
  if (!(engine instanceof ShardedEngine)) throw invalidArgument('engine', 'the result of createEngine()', engine);
  checkDeadline(options);
  requireTls('A group');
  const groupContext = ShardedEngine.groupContext(engine);
  const env = { ...process.env };
  const formed = await new Join(groupContext, env).run(options);
  const isGuarded = readPmiEndpoint(env) !== undefined || hasCredentials(groupContext.handshakeContext.settings);
  return new MeshGroup(groupContext, formed, isGuarded);
}

function standAlone(groupContext: GroupContext): Formed {
  const mesh = new Mesh(groupContext, RankMap.ofGroup(0, 1), randomBytes(PORT_TOKEN_BYTES));
  return { mesh, listenHost: LOOPBACK, ownHost: LOOPBACK, rootHost: LOOPBACK };
}

/** One `joinGroup` call. It finds rank 0 by PMI or MASTER_ADDR; the rest is the same for all launchers. */
class Join {
  private readonly joining = new AbortController();
  private readonly credentials: Credentials;
  private side: BootstrapServer | BootstrapClient | undefined = undefined;
  private readonly pmiEndpoint: PmiEndpoint | undefined;
  private pmi: PmiClient | undefined = undefined;
  private launch: Launch = { rank: 0, size: 1 };
  private isInPmi = false;
  /** Of rank 0's bootstrap server. */
  private port = 0;

  constructor(
    private readonly groupContext: GroupContext,
    private readonly env: NodeJS.ProcessEnv,
  ) {
    this.pmiEndpoint = readPmiEndpoint(env);
    this.credentials = groupContext.handshakeContext.settings;
  }

  async run(deadline: Deadline | undefined): Promise<Formed> {
    const { joining, pmiEndpoint } = this;
    const ending = new Deferred<undefined>();
    const close = (): Promise<void> => {
      joining.abort(new ShardwireError('ERR_CLOSED', `Rank ${this.launch.rank}'s engine was closed.`));
      return ending.promise;
    };
    this.groupContext.admit({ close, finished: ending.promise });
    const stopWatching = watchDeadline(
      withDefaultTimeout(deadline, JOIN_TIMEOUT_MS),
      () => this.waitingFor,
      (error) => joining.abort(error),
    );
    try {
      if (pmiEndpoint && 'id' in pmiEndpoint) pmiIdentity ??= await this.openPmi().identify(pmiEndpoint.id);
      const launch = (this.launch = readLaunch({ ...this.env, ...pmiIdentity }));
      if (launch.size === 1) {
        // A launcher takes a socket that closes before the exchange has ended for a crash.
        await this.pmi?.share('alone');
        return standAlone(this.groupContext);
      }
      const bootstrap = await unlessAborted(
        joining.signal,
        launch.master ? this.atMaster(launch.master) : this.overPmi(),
      );
      const mesh = await form(this.groupContext, bootstrap);
      const { side } = this;
      side?.close();
      if (side instanceof BootstrapServer) this.keepServer(side, mesh);
      const { listenHost, ownHost } = bootstrap;
      return { mesh, listenHost, ownHost, rootHost: bootstrap.locate(0, LOOPBACK)[0] };
    } catch (error) {
      joining.abort(error);
      throw error;
    } finally {
      stopWatching();
      ending.resolve(undefined);
    }
  }

  private get waitingFor(): string {
    const { side, launch } = this;
    if (launch.size === 1) return "the launcher's PMI";
    return this.isInPmi || !side ? `all ${launch.size} ranks to call joinGroup` : side.waitingFor;
  }

  private async atMaster({ host, port, spansHosts }: NonNullable<Launch['master']>): Promise<Bootstrap> {
    const { credentials, launch } = this;
    const isGuarded = hasCredentials(credentials);
    const resolve = (): Promise<string[]> => (isGuarded ? resolveMaster(host) : resolveToLoopback(host, spansHosts));
    if (launch.rank > 0)
      return await this.createClient(credentials).join(async () => ({
        hosts: await resolve(),
        port,
        servername: host,
      }));
    // A name may be loopback here and not elsewhere, and an address may be a NAT's, which this host cannot bind.
    const isWide = isGuarded && host !== 'localhost' && !(isIP(host) && isLoopback(host));
    const bootstrapServer = await this.openServer(credentials, isWide ? undefined : (await resolve())[0], port);
    return await bootstrapServer.join();
  }

  private async overPmi(): Promise<Bootstrap> {
    if (this.launch.rank > 0) {
      const name = (pmiPortName ??= await this.share(undefined));
      return await this.createClient(this.credentialsFor(name.token)).join(() => Promise.resolve(targetOf(name)));
    }
    const token = pmiPortName?.token ?? randomBytes(PORT_TOKEN_BYTES);
    const bootstrapServer = await this.openServer(this.credentialsFor(token), undefined, pmiPortName?.port ?? 0);
    pmiPortName ??= await this.share(writePortName({ hosts: ownHosts(), port: this.port, token }));
    return await bootstrapServer.join();
  }

  private async share(value: string | undefined): Promise<PortName> {
    this.isInPmi = true;
    const name = readPortName(await this.openPmi().share(value));
    this.isInPmi = false;
    if (!name) throw pmiError("what it passed on is not rank 0's address");
    return name;
  }

  private openPmi(): PmiClient {
    return (this.pmi ??= PmiClient.open(this.pmiEndpoint as PmiEndpoint, this.joining.signal));
  }

  private credentialsFor(token: Buffer): Credentials {
    return { secret: deriveSecret(this.credentials.secret, token) };
  }

  private createClient(credentials: Credentials): BootstrapClient {
    return (this.side = new BootstrapClient(this.launch, credentials, this.joining));
  }

  private async openServer(credentials: Credentials, host: string | undefined, port: number): Promise<BootstrapServer> {
    const { signal } = this.joining;
    signal.throwIfAborted();
    bootstrapServers.get(port)?.server.close();
    const bootstrapServer = (this.side = new BootstrapServer(this.launch.size, credentials, this.joining));
    try {
      this.port = await bootstrapServer.server.open(host, port);
    } catch (error) {
      if (!(error instanceof ShardwireError) || error.code !== 'ERR_ADDRESS_IN_USE') throw error;
      const advice = 'Either rank 0 was claimed twice, or the job needs another SHARDWIRE_PORT.';
      throw new ShardwireError(error.code, `${error.message} ${advice}`, { rank: 0, cause: error });
    }
    if (signal.aborted) bootstrapServer.server.close();
    signal.throwIfAborted();
    return bootstrapServer;
  }

  private keepServer(bootstrapServer: BootstrapServer, mesh: Mesh): void {
    const { port } = this;
    const close = (): void => {
      bootstrapServer.server.close();
      if (bootstrapServers.get(port) === bootstrapServer) bootstrapServers.delete(port);
    };
    // A launcher that speaks PMI gives out each rank once.
    if (!this.launch.master || mesh.signal.aborted) return close();
    bootstrapServers.set(port, bootstrapServer);
    mesh.signal.addEventListener('abort', close);
  }
}

async function resolveMaster(host: string): Promise<string[]> {
  return isIP(host) ? inEveryZone(host) : await addressesOf(host).catch((cause: unknown) => cannotFind(host, cause));
}

function cannotFind(host: string, cause: unknown): never {
  throw new ShardwireError('ERR_UNREACHABLE', `Cannot find MASTER_ADDR ${host}: ${messageOf(cause)}.`, { cause });
}

/** Rank 0 listens on the first. The other ranks' resolvers may give another order. */
async function resolveToLoopback(host: string, spansHosts: boolean): Promise<string[]> {
  const found = await lookup(host, { all: true }).catch((cause: unknown) => cannotFind(host, cause));
  const addresses = found.map(({ address }) => address);
  if (isLoopback(addresses[0])) return addresses.filter(isLoopback);
  // torchrun gives this host's name even if all ranks are here.
  if (!spansHosts && addresses.some(isOwnHost)) return [LOOPBACK];
  const advice = 'Give every rank\'s engine the same "secret", or "tls", or set SHARDWIRE_SECRET';
  throw new ShardwireError(
    'ERR_INVALID_ARGUMENT',
    `MASTER_ADDR ${host} is beyond loopback, where anyone could join. ${advice}.`,
  );
}
