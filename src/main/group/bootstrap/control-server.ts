// Authenticated sockets for the bootstrap, in TLS if there are credentials. They carry
// a few control frames, and no application data.
import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { onAbort } from '../../../shared/base/abort.js';
import { watchDeadline } from '../../../shared/base/deadline.js';
import { messageOf, type ShardwireError } from '../../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../../shared/base/timers.js';
import { addon, systemError } from '../../../shared/native/addon.js';
import { MAX_RANKS } from '../../../shared/wire/group.js';
import { formatAddress } from '../../cm/address.js';
import { ControlChannel } from '../../cm/control-channel.js';
import { authenticateServer, Authenticator } from '../../cm/authentication.js';
import { connectToAny, raceAttempts } from '../../cm/happy-eyeballs.js';
import { RANK_RULE } from '../../cm/peer-user.js';
import type { Credentials } from '../../credentials.js';

const BACKLOG = 4096;
const MAX_PENDING_CLIENTS = 4096;
const AUTH_TIMEOUT_MS = 30_000;
const TCP_TIMEOUT_MS = 10_000;
/** Room for an entry from every rank of two jobs. */
const MAX_BOOTSTRAP_FRAME_BYTES = 2 * MAX_RANKS * 128;
/**
 * TCP keepalive: Node then probes ten times, a second apart. The kernel answers, so a busy rank does not count as lost.
 */
const KEEP_ALIVE_MS = 1000;
/** The kernel sends no keepalive while data is unacknowledged, and would retransmit for a quarter of an hour. */
const MAX_SILENCE_MS = 11_000;

/** Accepts and authenticates the control sockets of other ranks. */
export class ControlServer {
  private readonly server = createServer((socket) => void this.authenticate(socket));
  /** Sockets that `onClient` has not accepted yet, oldest first. */
  private readonly pendingClients = new Set<Socket>();
  private readonly authenticator: Authenticator;

  /**
   * `onClient` gets clients that have shown `credentials`, or without any run as this user. If it rejects, the client is
   * told why and dropped.
   */
  constructor(
    credentials: Credentials,
    private readonly onClient: (control: ControlChannel) => Promise<void>,
  ) {
    this.authenticator = new Authenticator(credentials, RANK_RULE);
  }

  /** Listens on `host`, or without one on every address. Returns the port. */
  async open(host: string | undefined, port: number): Promise<number> {
    try {
      await once(this.server.listen({ host, port, backlog: BACKLOG, exclusive: true }), 'listening');
    } catch (error) {
      const name = (error as NodeJS.ErrnoException).code ?? messageOf(error);
      const code = name === 'EADDRINUSE' ? 'ERR_ADDRESS_IN_USE' : 'ERR_INVALID_ARGUMENT';
      throw systemError(code, `listen on port ${port}`, name, error);
    }
    // A failed accept affects only that client.
    this.server.on('error', () => undefined);
    return (this.server.address() as AddressInfo).port;
  }

  /** Clients for which `onClient` has resolved stay connected. */
  close(): void {
    this.server.close();
    for (const socket of this.pendingClients) socket.destroy();
  }

  private async authenticate(socket: Socket): Promise<void> {
    const { pendingClients } = this;
    if (pendingClients.size >= MAX_PENDING_CLIENTS) {
      const [oldest] = pendingClients;
      pendingClients.delete(oldest);
      oldest.destroy();
    }
    pendingClients.add(socket);
    const timer = setTimeout(() => socket.destroy(), AUTH_TIMEOUT_MS);
    const control = openControlChannel(socket, 'a client');
    try {
      await this.authenticator.authenticate(control);
      await this.onClient(configureAuthenticated(control));
    } catch (error) {
      await control.sendError(error);
      socket.destroy();
    } finally {
      clearTimeout(timer);
      pendingClients.delete(socket);
    }
  }
}

export interface ServerAddress {
  /** IP addresses, in order of preference. */
  readonly hosts: readonly string[];
  readonly port: number;
  /** What its certificate must name, if not the address. */
  readonly servername?: string;
}

/**
 * Tries the hosts in order, overlapping, and keeps the first that shows `credentials`. The server may be about to listen,
 * so a host that fails is tried again while others are silent.
 */
export async function connectToControlServer(
  { hosts, port, servername }: ServerAddress,
  credentials: Credentials,
  signal: AbortSignal,
): Promise<ControlChannel> {
  const attempt = async (host: string, lost: AbortSignal): Promise<ControlChannel> => {
    const control = openControlChannel(await connectSocket(host, port, lost), formatAddress(host, port));
    onAbort(lost, () => control.socket.destroy());
    // Any user could have taken the port before rank 0.
    await authenticateServer(control, credentials, servername ?? host, RANK_RULE);
    return configureAuthenticated(control);
  };
  const isTransient = ({ code }: NodeJS.ErrnoException): boolean => code === 'ERR_UNREACHABLE';
  const race = (): Promise<ControlChannel> =>
    raceAttempts(hosts, attempt, { signal, isTransient, isInformative: (error) => !isTransient(error) });
  const winner = await race();
  if (hosts.length === 1 || winner.tcp.remoteAddress === hosts[0]) return winner;
  // The server may have begun to listen between two attempts. The address decides which network a rank's traffic takes,
  // so it must not be left to that chance.
  winner.socket.destroy();
  return await race();
}

async function connectSocket(host: string, port: number, signal: AbortSignal): Promise<Socket> {
  const connecting = new AbortController();
  const stopWatching = watchDeadline(
    { timeoutMs: TCP_TIMEOUT_MS, signal },
    () => host,
    () => connecting.abort(new Error(`no answer in ${TCP_TIMEOUT_MS} ms`)),
  );
  try {
    return await connectToAny({ host, port }, connecting.signal, TCP_TIMEOUT_MS);
  } catch (error) {
    throw unreachable(formatAddress(host, port), error as Error);
  } finally {
    stopWatching();
  }
}

function openControlChannel(socket: Socket, whom: string): ControlChannel {
  return new ControlChannel(socket, (error) => unreachable(whom, error));
}

function unreachable(whom: string, error: NodeJS.ErrnoException | undefined): ShardwireError {
  return systemError('ERR_UNREACHABLE', `reach ${whom}`, error?.code ?? error?.message ?? 'it hung up', error);
}

function configureAuthenticated(control: ControlChannel): ControlChannel {
  control.maxFrameBytes = MAX_BOOTSTRAP_FRAME_BYTES;
  control.tcp.setKeepAlive(true, KEEP_ALIVE_MS);
  if (!control.socket.destroyed) addon.limitUnacknowledged(control.fd, MAX_SILENCE_MS);
  return control;
}

/**
 * Half-closes and lingers, so that the last frames reach a peer that is still writing. A plain close would reset it.
 */
export function closeGracefully({ socket }: ControlChannel, lingerMs = 250): Promise<void> {
  if (socket.destroyed) return Promise.resolve();
  const timer = setTimeout(() => socket.destroy(), lingerMs);
  return new Promise((resolve) =>
    socket.end().once('close', () => {
      clearTimeout(timer);
      resolve();
    }),
  );
}
