import type { Worker } from 'node:cluster';
import { lookup } from 'node:dns/promises';
import type { AddressInfo, Socket } from 'node:net';
import { bindToContext } from '../../shared/base/async-context.js';
import { checkFunction, checkInteger, checkOptions } from '../../shared/base/checks.js';
import { Deferred } from '../../shared/base/deferred.js';
import { invalidArgument, messageOf, ShardwireError } from '../../shared/base/errors.js';
import { addon, systemError } from '../../shared/native/addon.js';
import type { Connection, Listener, ListenOptions } from '../api.js';
import { hasCredentials } from '../credentials.js';
import type { RailSet } from '../rails/rail-set.js';
import { Authenticator } from './authentication.js';
import { checkPath, formatAddress, formatPath, isLoopback, LAST_PORT } from './address.js';
import { type AcceptContext, ServerHandshake, type ListenerContext } from './server-handshake.js';
import type { HandshakeContext } from './transport-parameters.js';
import { refuseIfShort } from './descriptors.js';
import { ListenSocket } from './listen-socket.js';
import { LISTENER_RULE } from './peer-user.js';
import { findClusterWorker, SharedPort } from './shared-port.js';
import { forUnixSocket, SocketFile } from './socket-file.js';

/**
 * Handshakes that have not sent a request yet. Beyond this the oldest is evicted, so idle clients cannot block others.
 */
const MAX_PENDING_CLIENTS = 4096;
const WILDCARDS = ['0.0.0.0', '::'];

const LISTEN_CODES: Record<string, string | undefined> = { EADDRINUSE: 'ERR_ADDRESS_IN_USE', EACCES: 'ERR_ACCESS' };

/** A listener's sockets, and the handshakes that have begun on them. */
export class SocketListener {
  private readonly ending = new Deferred<undefined>();
  /** Resolves when the port is free and every handshake has ended. */
  readonly finished: Promise<void> = this.ending.promise;
  /** On this process's own port. Beside a shared one it is opened only if links need it. */
  private listenSocket: ListenSocket | undefined = undefined;
  private sharedPort: SharedPort | undefined = undefined;
  private socketFile: SocketFile | undefined = undefined;
  /** By address. Undefined if it could not be opened. */
  private readonly railListenSockets = new Map<string, Promise<ListenSocket | undefined>>();
  private readonly handshakes = new Set<ServerHandshake>();
  /** Handshakes that have not sent a request yet, oldest first. */
  private readonly pendingClients = new Set<ServerHandshake>();
  private readonly maxPendingClients = Math.min(MAX_PENDING_CLIENTS, Math.floor(addon.descriptorLimit() / 2));
  private readonly listenerContext: ListenerContext;
  private readonly where: { host: string; port: number; insecure: boolean; reusePort: boolean };
  private readonly file: { path: string; mode: number } | undefined;
  private readonly context: HandshakeContext;
  /** Set until the bind has succeeded. */
  private opening: Promise<unknown> | undefined = undefined;
  private closing = false;

  constructor(context: HandshakeContext, options: ListenOptions, onConnection: (connection: Connection) => void) {
    checkOptions('options', options, ['host', 'port', 'insecure', 'reusePort', 'path', 'mode', 'decide']);
    this.file = readFileOptions(options);
    this.context = this.file ? forUnixSocket(context) : context;
    const { host = '127.0.0.1', port = 0, insecure = false, reusePort = false } = options;
    if (typeof host !== 'string' || !/^[^\s\0]+$/.test(host))
      throw invalidArgument('host', 'a host name or IP address', host);
    if (typeof insecure !== 'boolean') throw invalidArgument('insecure', 'a boolean', insecure);
    if (typeof reusePort !== 'boolean') throw invalidArgument('reusePort', 'a boolean', reusePort);
    checkInteger('port', port, 0, LAST_PORT);
    const { decide } = options as { decide?: unknown };
    if (decide !== undefined) checkFunction('decide', decide);
    checkFunction('onConnection', onConnection);
    this.where = { host: host.replace(/^\[(.*)\]$/, '$1'), port, insecure, reusePort };
    const bonds = new Map<string, RailSet>();
    const userRule = insecure || this.file ? undefined : LISTENER_RULE;
    this.listenerContext = {
      bonds,
      authenticator: new Authenticator(context.settings, userRule, (id) => bonds.get(id)?.parameters.secret),
      decide: options.decide && bindToContext(options.decide.bind(options)),
      onConnection: bindToContext(onConnection),
      listenOn: (address) => this.listenOn(address),
    };
  }

  async open(): Promise<Listener> {
    let bound: Pick<AddressInfo, 'address' | 'port'>;
    try {
      bound = await (this.opening = this.file ? this.bindFile(this.file) : this.bind());
      this.opening = undefined;
      if (this.closing) throw new ShardwireError('ERR_CLOSED', 'Cannot listen: the engine was closed.');
    } catch (error) {
      await this.close();
      throw error;
    }
    const { address: host, port } = bound;
    const close = (): Promise<void> => this.close();
    return {
      host,
      port,
      address: this.file ? formatPath(host) : formatAddress(host, port),
      close,
      [Symbol.asyncDispose]: close,
    };
  }

  close(): Promise<void> {
    if (!this.closing) void this.stop();
    return this.finished;
  }

  abortHandshakes(which: (handshake: ServerHandshake) => boolean = () => true): void {
    const cause = new ShardwireError('ERR_CLOSED', 'The listener was closed.');
    for (const handshake of this.handshakes) if (which(handshake)) handshake.abort(cause);
  }

  private async bind(): Promise<AddressInfo> {
    const { host, port, insecure, reusePort } = this.where;
    try {
      const { address } = await lookup(host);
      if (!isLoopback(address) && !insecure && !hasCredentials(this.context.settings)) {
        const advice = 'Give the engine a "secret" or "tls", or pass "insecure: true"';
        throw new ShardwireError(
          'ERR_INVALID_ARGUMENT',
          `"host" ${host} is beyond loopback, where anyone could connect. ${advice}.`,
        );
      }
      const worker = port === 0 ? undefined : findClusterWorker();
      if (worker ?? (reusePort && port !== 0)) return await this.bindShared(address, worker);
      await (this.listenSocket = this.createListenSocket(false)).open(address, port);
      return this.listenSocket.address;
    } catch (error) {
      if (error instanceof ShardwireError) throw error;
      const name = (error as NodeJS.ErrnoException).code ?? messageOf(error);
      const code = LISTEN_CODES[name] ?? 'ERR_INVALID_ARGUMENT';
      throw systemError(code, `listen on host ${host}, port ${port}`, name, error);
    }
  }

  private async bindFile({ path, mode }: { path: string; mode: number }): Promise<{ address: string; port: number }> {
    const own = (this.listenSocket = this.createListenSocket(false));
    own.openAcceptors();
    const accepted = { acceptors: own.acceptors, isForRails: false, ownPort: 0, path };
    await (this.socketFile = new SocketFile(path, (socket) => this.admit(socket, accepted))).open(mode);
    return { address: path, port: 0 };
  }

  private async bindShared(address: string, worker: Worker | undefined): Promise<AddressInfo> {
    const { devices, rails } = this.context.settings;
    const own = this.createListenSocket(true);
    const needsOwnPort = rails > 1 || devices.some(({ device }) => device.bindsPort);
    if (needsOwnPort) await (this.listenSocket = own).open(address, 0);
    else own.openAcceptors();
    const accepted = { acceptors: own.acceptors, isForRails: false, ownPort: needsOwnPort ? own.address.port : 0 };
    this.sharedPort = new SharedPort(
      (socket) => this.admit(socket, accepted),
      () => void this.close(),
    );
    await this.sharedPort.open(address, this.where.port, worker);
    return this.sharedPort.address;
  }

  private async listenOn(address: string): Promise<boolean> {
    if (this.closing || !this.listenSocket) return false;
    const { address: bound, port } = this.listenSocket.address;
    if (address === bound || WILDCARDS.includes(bound)) return true;
    let opening = this.railListenSockets.get(address);
    if (!opening) {
      const listenSocket = this.createListenSocket(true);
      opening = listenSocket.open(address, port).then(
        () => listenSocket,
        () => void this.railListenSockets.delete(address),
      );
      this.railListenSockets.set(address, opening);
    }
    return (await opening) !== undefined;
  }

  private createListenSocket(isForRails: boolean): ListenSocket {
    return new ListenSocket(this.context, isForRails, (socket, listenSocket) => this.admit(socket, listenSocket));
  }

  private async stop(): Promise<void> {
    this.closing = true;
    if (this.opening) await this.opening.catch(() => undefined);
    this.sharedPort?.stopAccepting();
    this.socketFile?.stopAccepting();
    this.listenSocket?.stopAccepting();
    const others = this.railListenSockets.size > 0 ? await Promise.all(this.railListenSockets.values()) : [];
    for (const listenSocket of others) listenSocket?.stopAccepting();
    this.abortHandshakes((handshake) => !handshake.isTestingPath);
    await Promise.all([...this.handshakes].map((handshake) => handshake.finished));
    for (const listenSocket of [this.listenSocket, ...others]) listenSocket?.closeAcceptors();
    this.ending.resolve(undefined);
  }

  private admit(socket: Socket, accepted: AcceptContext): void {
    const { handshakes, pendingClients } = this;
    if (pendingClients.size >= this.maxPendingClients) {
      const [oldest] = pendingClients;
      pendingClients.delete(oldest);
      oldest.abort(new ShardwireError('ERR_NO_RESOURCES', 'Too many handshakes are waiting.'));
    }
    if (refuseIfShort(socket, accepted.isForRails || hasCredentials(this.context.settings))) return;
    const handshake: ServerHandshake = new ServerHandshake(this.context, socket, accepted, this.listenerContext, () =>
      pendingClients.delete(handshake),
    );
    handshakes.add(handshake);
    pendingClients.add(handshake);
    void handshake.finished.then(() => {
      handshakes.delete(handshake);
      pendingClients.delete(handshake);
    });
  }
}

function readFileOptions({
  path,
  mode,
  host,
  port,
  reusePort,
}: ListenOptions): { path: string; mode: number } | undefined {
  const clash = Object.entries(path === undefined ? { mode } : { host, port, reusePort }).find(
    ([, value]) => value !== undefined,
  );
  if (clash)
    throw new ShardwireError(
      'ERR_INVALID_ARGUMENT',
      `"${clash[0]}" cannot be given ${path === undefined ? 'without' : 'with'} "path".`,
    );
  return path === undefined
    ? undefined
    : { path: checkPath('path', path), mode: checkInteger('mode', mode ?? 0o600, 0, 0o777) };
}
