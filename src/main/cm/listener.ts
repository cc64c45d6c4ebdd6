import { lookup } from 'node:dns/promises';
import type { Socket } from 'node:net';
import { bindToContext } from '../../shared/base/async-context.js';
import { checkFunction, checkInteger, checkOptions } from '../../shared/base/checks.js';
import { Deferred } from '../../shared/base/deferred.js';
import { invalidArgument, messageOf, ShardwireError } from '../../shared/base/errors.js';
import { addon, systemError } from '../../shared/native/addon.js';
import type { Connection, Listener, ListenOptions } from '../api.js';
import { formatAddress, isLoopback, LAST_PORT } from './address.js';
import { Admission, type Host } from './admission.js';
import type { Manager } from './agreement.js';
import { refuseIfShort } from './descriptors.js';
import { Entrance } from './entrance.js';
import { requireOwnUser } from './peer-user.js';

/** Clients that have not got as far as a request. Beyond this the oldest makes way, so they cannot keep one out. */
const MOST_STRANGERS = 4096;
const WILDCARDS = ['0.0.0.0', '::'];

const LISTEN_CODES: Record<string, string | undefined> = { EADDRINUSE: 'ERR_ADDRESS_IN_USE', EACCES: 'ERR_ACCESS' };

/** A listener's sockets, and the handshakes that have begun on them. */
export class SocketListener {
  private readonly ending = new Deferred<undefined>();
  /** Resolves when the port is free and every handshake has ended. */
  readonly finished: Promise<void> = this.ending.promise;
  private readonly entrance: Entrance;
  /** By address. Undefined if it could not be opened. */
  private readonly railEntrances = new Map<string, Promise<Entrance | undefined>>();
  private readonly admissions = new Set<Admission>();
  /** Oldest first. */
  private readonly strangers = new Set<Admission>();
  private readonly mostStrangers = Math.min(MOST_STRANGERS, Math.floor(addon.descriptorLimit() / 2));
  private readonly host: Host;
  private readonly where: { host: string; port: number; insecure: boolean };
  /** Until it has succeeded. */
  private opening: Promise<unknown> | undefined = undefined;
  private closing = false;

  constructor(
    private readonly manager: Manager,
    options: ListenOptions,
    onConnection: (connection: Connection) => void,
  ) {
    checkOptions('options', options, ['host', 'port', 'insecure', 'decide']);
    const { host = '127.0.0.1', port = 0, insecure = false } = options;
    if (typeof host !== 'string' || !/^[^\s\0]+$/.test(host))
      throw invalidArgument('host', 'a host name or IP address', host);
    if (typeof insecure !== 'boolean') throw invalidArgument('insecure', 'a boolean', insecure);
    checkInteger('port', port, 0, LAST_PORT);
    const { decide } = options as { decide?: unknown };
    if (decide !== undefined) checkFunction('decide', decide);
    checkFunction('onConnection', onConnection);
    this.where = { host: host.replace(/^\[(.*)\]$/, '$1'), port, insecure };
    this.entrance = this.createEntrance(false);
    this.host = {
      bonds: new Map(),
      checkUser: insecure ? () => undefined : requireOwnUser,
      decide: options.decide && bindToContext(options.decide.bind(options)),
      onConnection: bindToContext(onConnection),
      listenOn: (address) => this.listenOn(address),
    };
  }

  async open(): Promise<Listener> {
    try {
      await (this.opening = this.bind());
      this.opening = undefined;
      if (this.closing) throw new ShardwireError('ERR_CLOSED', 'Cannot listen: the engine was closed.');
    } catch (error) {
      await this.close();
      throw error;
    }
    const { address: host, port } = this.entrance.address;
    const close = (): Promise<void> => this.close();
    return { host, port, address: formatAddress(host, port), close, [Symbol.asyncDispose]: close };
  }

  close(): Promise<void> {
    if (!this.closing) void this.stop();
    return this.finished;
  }

  abortHandshakes(which: (admission: Admission) => boolean = () => true): void {
    const cause = new ShardwireError('ERR_CLOSED', 'The listener was closed.');
    for (const admission of this.admissions) if (which(admission)) admission.abort(cause);
  }

  private async bind(): Promise<void> {
    const { host, port, insecure } = this.where;
    try {
      const { address } = await lookup(host);
      if (!isLoopback(address) && !insecure && !this.manager.settings.secret) {
        const advice = 'Give the engine a "secret", or pass "insecure: true"';
        throw new ShardwireError(
          'ERR_INVALID_ARGUMENT',
          `"host" ${host} is beyond loopback, where anyone could connect. ${advice}.`,
        );
      }
      await this.entrance.open(address, port);
    } catch (error) {
      if (error instanceof ShardwireError) throw error;
      const name = (error as NodeJS.ErrnoException).code ?? messageOf(error);
      const code = LISTEN_CODES[name] ?? 'ERR_INVALID_ARGUMENT';
      throw systemError(code, `listen on host ${host}, port ${port}`, name, error);
    }
  }

  private async listenOn(address: string): Promise<boolean> {
    if (this.closing) return false;
    const { address: bound, port } = this.entrance.address;
    if (address === bound || WILDCARDS.includes(bound)) return true;
    let opening = this.railEntrances.get(address);
    if (!opening) {
      const entrance = this.createEntrance(true);
      opening = entrance.open(address, port).then(
        () => entrance,
        () => void this.railEntrances.delete(address),
      );
      this.railEntrances.set(address, opening);
    }
    return (await opening) !== undefined;
  }

  private createEntrance(isForRails: boolean): Entrance {
    return new Entrance(this.manager, isForRails, (socket, entrance) => this.admit(socket, entrance));
  }

  private async stop(): Promise<void> {
    this.closing = true;
    if (this.opening) await this.opening.catch(() => undefined);
    this.entrance.stopAccepting();
    const others = this.railEntrances.size > 0 ? await Promise.all(this.railEntrances.values()) : [];
    for (const entrance of others) entrance?.stopAccepting();
    this.abortHandshakes((admission) => !admission.isTestingPath);
    await Promise.all([...this.admissions].map((admission) => admission.finished));
    for (const entrance of [this.entrance, ...others]) entrance?.closeReceptions();
    this.ending.resolve(undefined);
  }

  private admit(socket: Socket, entrance: Entrance): void {
    const { admissions, strangers } = this;
    if (strangers.size >= this.mostStrangers) {
      const [oldest] = strangers;
      strangers.delete(oldest);
      oldest.abort(new ShardwireError('ERR_NO_RESOURCES', 'Too many handshakes are waiting.'));
    }
    if (refuseIfShort(socket)) return;
    const admission: Admission = new Admission(this.manager, socket, entrance, this.host, () =>
      strangers.delete(admission),
    );
    admissions.add(admission);
    strangers.add(admission);
    void admission.finished.then(() => {
      admissions.delete(admission);
      strangers.delete(admission);
    });
  }
}
