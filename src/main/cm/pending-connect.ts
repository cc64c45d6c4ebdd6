import { randomBytes } from 'node:crypto';
import { checkDeadline, DEADLINE_KEYS, withDefaultTimeout } from '../../shared/base/deadline.js';
import { invalidArgument, ShardwireError } from '../../shared/base/errors.js';
import { monotonicMs } from '../../shared/base/timers.js';
import { TOKEN_BYTES } from '../../shared/channel/path-test.js';
import type { Device } from '../../shared/devices/device.js';
import type { Connection, ConnectOptions } from '../api.js';
import { publishConnect } from '../diagnostics.js';
import { listPorts, readPlan, writePorts } from '../rails/plan.js';
import type { DeviceChoice, Settings } from '../settings.js';
import { FIRST_UNPRIVILEGED_PORT, LAST_PORT, parseAddress } from './address.js';
import {
  checkPrivateData,
  type HandshakeContext,
  readPrivateData,
  readParameters,
  type TransportParameters,
} from './transport-parameters.js';
import { ClientHandshake } from './client-handshake.js';
import { authenticateServer } from './authentication.js';
import { NOT_LISTED_BY_PEER } from './handshake.js';
import type { PortPair } from './path-history.js';
import { connectRails } from './rail-handshake.js';
import { forUnixSocket } from './socket-file.js';

const CONNECT_TIMEOUT_MS = 10_000;
/** What devices that can fail silently leave of a deadline for those after them, or half of it if that is less. */
const FALLBACK_MS = 3000;
const MAX_PORT_PAIRS = 12;
const PATH_FAILURES = ['ERR_UNREACHABLE', 'ERR_NO_PATH', 'ERR_PEER_LOST'];
const CONNECT_KEYS = [...DEADLINE_KEYS, 'privateData', 'servername'] as const;

/**
 * One `connect` call: the client handshake for a new connection. It offers devices in the client's order of preference.
 */
export class PendingConnect extends ClientHandshake {
  /** Rejects as soon as the deadline passes. */
  readonly connection: Promise<Connection>;
  /** Resolves when the handshake has released everything. */
  readonly finished: Promise<void>;
  private readonly fallBackAtMs: number;
  private resolve!: (connection: Connection) => void;
  private reject!: (cause: unknown) => void;

  constructor(
    context: HandshakeContext,
    address: string,
    options: ConnectOptions | undefined,
    hosts?: readonly string[],
  ) {
    const target = { ...parseAddress(address), hosts };
    checkDeadline(options, CONNECT_KEYS);
    const privateData = checkPrivateData(options?.privateData);
    const servername =
      checkServername(options?.servername, context.settings) ?? ('path' in target ? 'localhost' : target.host);
    super('path' in target ? forUnixSocket(context) : context, target);
    this.connection = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
    publishConnect(address, this.connection);
    const deadline = withDefaultTimeout(options, CONNECT_TIMEOUT_MS);
    const { timeoutMs = CONNECT_TIMEOUT_MS } = deadline;
    this.fallBackAtMs = monotonicMs() + timeoutMs - Math.min(timeoutMs / 2, FALLBACK_MS);
    this.finished = this.connectAndRun(deadline, () => this.run(privateData, servername)).catch(this.reject);
  }

  override abort(cause: Error): void {
    this.reject(cause);
    super.abort(cause);
  }

  private async run(privateData: Buffer, servername: string): Promise<void> {
    const { control } = this;
    const { settings } = this.context;
    this.session = await authenticateServer(control, settings, servername);

    this.waitingFor = 'a decision from';
    void control.send('request', this.writeParameters(privateData));
    const reply = await control.receive('accept', 'reject');
    if (reply.type === 'reject') {
      throw new ShardwireError('ERR_REJECTED', `${this.address} rejected the connection.`, {
        privateData: readPrivateData(reply),
      });
    }

    const parameters = readParameters(reply);
    this.agreeOnEncryption(parameters);
    if (reply.has('port')) this.listenerPort = reply.integer('port', FIRST_UNPRIVILEGED_PORT, LAST_PORT);
    for (const choice of settings.devices) {
      this.waitingFor = `a ${choice.label} link to`;
      const reason = await this.tryDevice(choice, parameters);
      if (reason === undefined) return;
      this.skipped.push({ device: choice.label, reason });
    }
    const reasons = this.skipped.map(({ device, reason }) => `${device}: ${reason}`).join('; ');
    throw new ShardwireError(
      this.shortage ? 'ERR_NO_RESOURCES' : 'ERR_UNREACHABLE',
      `No device reaches ${this.address} (${reasons}).`,
    );
  }

  /** Returns why the device cannot be used, or undefined once the connection is established. */
  private async tryDevice(choice: DeviceChoice, parameters: TransportParameters): Promise<string | undefined> {
    const { device } = choice;
    if (!parameters.deviceKinds.includes(device.kind)) return NOT_LISTED_BY_PEER;
    const lack = await this.attempt(() => this.context.shards.checkRoomFor(device));
    if (typeof lack === 'string') return lack;
    const { settings, pathHistory } = this.context;
    const hasFallback = settings.devices.at(-1) !== choice;
    const key = `${choice.label} ${this.remoteAddress}`;
    const known = device.firstAnswerMs ? pathHistory.get(key) : undefined;
    if (hasFallback && typeof known === 'string') return `within the last minute, ${known}`;
    this.answerByMs = hasFallback ? this.fallBackAtMs : Infinity;
    const isFirstOfKind = settings.devices.find((other) => other.device === device) === choice;
    if (isFirstOfKind && device.ports && settings.rails > 1) {
      const reason = await this.tryRails(device, parameters);
      if (reason === undefined) return undefined;
      this.skipped.push({ device: `${device.kind} rails`, reason });
    }

    if (!device.firstAnswerMs) return await this.tryLink(choice, parameters);
    return await this.tryPortPairs(choice, parameters, key, typeof known === 'object' ? known : undefined);
  }

  /** As `tryDevice`. Each of this side's ports is tried with each of the peer's, while it is the path that fails. */
  private async tryPortPairs(
    choice: DeviceChoice,
    parameters: TransportParameters,
    key: string,
    known: PortPair | undefined,
  ): Promise<string | undefined> {
    const { pathHistory } = this.context;
    const isWorthFirstTry = known && known.own + known.peer > 0;
    if (isWorthFirstTry && (await this.tryLink(choice, parameters, known)) === undefined) return undefined;
    let pathFailure: string | undefined;
    for (let pair = { own: 0, peer: 0 }, count = 0; count < MAX_PORT_PAIRS; count++) {
      const reason = await this.tryLink(choice, parameters, pair);
      if (reason === undefined) {
        pathHistory.set(key, pair);
        return undefined;
      }
      const hasPathFailed = PATH_FAILURES.includes(this.failure?.code ?? '');
      if (hasPathFailed) pathHistory.set(key, (pathFailure ??= reason));
      // Otherwise a side has run out of ports, or cannot use the device at all.
      else if (count === 0) return reason;
      else if (!this.failure?.isPeers) break;
      if (monotonicMs() >= this.answerByMs) break;
      pair = hasPathFailed ? { ...pair, peer: pair.peer + 1 } : { own: pair.own + 1, peer: 0 };
    }
    return pathFailure;
  }

  /** As `tryDevice`, for one offer. */
  private async tryLink(
    choice: DeviceChoice,
    parameters: TransportParameters,
    pair?: PortPair,
  ): Promise<string | undefined> {
    const { device } = choice;
    const setup = { ...this.setup(choice, randomBytes(TOKEN_BYTES), this.aborter.signal), portChoice: pair?.own };
    const endpoint = await this.negotiate(device, setup, { portChoice: pair?.peer });
    if (typeof endpoint === 'string') return endpoint;
    try {
      await this.testLink(device, endpoint, setup, parameters, this.resolve);
      return undefined;
    } catch (error) {
      if (device.takesSocket || this.isFatal(error)) throw error;
      return `the path test failed: ${this.reasonFrom(error)}`;
    }
  }

  /** Returns why the connection must fall back to one link, or undefined once it is established. */
  private async tryRails(device: Device, parameters: TransportParameters): Promise<string | undefined> {
    const { context } = this;
    if (parameters.rails < 2) return 'the peer has not set "rails"';
    const localAddress = this.control.tcp.localAddress ?? '';
    const own = await this.attempt(() => listPorts(context.settings, device, localAddress));
    if (typeof own === 'string') return own;
    if (own.ports.length < 2) return 'this host has fewer than two ports that could reach the peer';
    const token = randomBytes(TOKEN_BYTES);
    const answer = await this.propose({ ...writePorts(own, localAddress), device: device.kind, token });
    if (typeof answer === 'string') return answer;
    const plan = await this.attempt(() =>
      readPlan(device, answer, own, Math.min(context.settings.rails, parameters.rails)),
    );
    if (typeof plan === 'string') return plan;

    const rails = this.openRails(device, plan, token, parameters);
    const railsConnected = connectRails(context, rails, {
      host: this.remoteAddress,
      port: this.listenerPort || (this.control.tcp.remotePort ?? 0),
    });
    try {
      await this.testRails(rails, Promise.all([rails.link.attached, railsConnected]), parameters, this.resolve);
      return undefined;
    } catch (error) {
      if (this.isFatal(error)) throw error;
      return this.reasonFrom(error);
    }
  }

  /** Whether the error rules out trying another device. */
  private isFatal(error: unknown): boolean {
    return this.abortCause !== undefined || !(error instanceof ShardwireError) || error.code === 'ERR_INTERNAL';
  }
}

export function checkServername(given: unknown, { certificates }: Settings): string | undefined {
  if (given === undefined) return undefined;
  if (typeof given !== 'string' || !/^[^\s\0]{1,253}$/.test(given))
    throw invalidArgument('servername', 'a host name or IP address', given);
  if (certificates) return given;
  throw new ShardwireError(
    'ERR_INVALID_ARGUMENT',
    '"servername" needs the engine\'s "tls": without that no name is checked.',
  );
}
