import type { Socket } from 'node:net';
import { PathTest } from '../../shared/channel/path-test.js';
import { closeEndpoint, type Device, type Endpoint, type LinkSetup } from '../../shared/devices/device.js';
import type { Timeouts } from '../../shared/link/heartbeat.js';
import { hasAddon, needsAddon } from '../../shared/native/addon.js';
import { CIPHER_NAME } from '../../shared/wire/cipher-record.js';
import { monotonicMs } from '../../shared/base/timers.js';
import { type FieldValues, MIN_PEER_TIMEOUT_MS } from '../../shared/wire/handshake.js';
import type { Connection } from '../api.js';
import type { PlannedRail } from '../rails/plan.js';
import { RailSet } from '../rails/rail-set.js';
import type { DeviceChoice } from '../settings.js';
import type { NewRail, RailSlot } from '../shards/rail-shard-handle.js';
import { ShardSet } from '../shards/shard-set.js';
import {
  type HandshakeContext,
  type HandshakeResult,
  type Skip,
  type TransportParameters,
  writeParameters,
} from './transport-parameters.js';
import { formatPath } from './address.js';
import { ControlChannel } from './control-channel.js';
import { PeerPath } from './peer-path.js';
import type { TlsSession } from './tls-session.js';

export const NOT_LISTED_BY_PEER = 'the peer does not list it in its devices';

/** Called with the new connection, before anything is delivered to it. */
type OnConnected = (connection: Connection) => void;

/** What the client's and the server's handshake share: the control channel, link setup and the path test. */
export abstract class Handshake {
  protected readonly skipped: Skip[] = [];
  protected remoteAddress = '';
  /** As in `LinkSetup`. */
  protected listenerPort = 0;
  /** Unless the two sides have no credentials, and this is no rail. */
  protected session: TlsSession | undefined = undefined;
  /** Undefined if links are not to be encrypted. */
  protected recordsPerKey: number | undefined = undefined;
  protected abortCause: Error | undefined = undefined;
  protected pathTest: { abort(cause: Error): void } | undefined = undefined;
  /** Settles when the shard has the latest link. */
  protected attaching: Promise<unknown> | undefined = undefined;
  /** Undefined on the client until the TCP connection is established. */
  private opened: ControlChannel | undefined = undefined;
  /** When a device that can fail silently must have had its first answer. */
  protected answerByMs = Infinity;
  private ownBundle: string | undefined = undefined;
  /** Of the latest link setup. */
  private peerPath: PeerPath | undefined = undefined;

  constructor(
    protected readonly context: HandshakeContext,
    private readonly isConnectingSide: boolean,
  ) {}

  abort(cause: Error): void {
    this.abortCause ??= cause;
    this.opened?.abort(cause);
    this.pathTest?.abort(cause);
  }

  protected abstract explainDisconnect(error: NodeJS.ErrnoException | undefined): Error;

  protected get control(): ControlChannel {
    if (!this.opened) throw new Error('The handshake has no socket yet.');
    return this.opened;
  }

  protected begin(socket: Socket, path: string | undefined): void {
    this.opened = new ControlChannel(socket, (error) => this.explainDisconnect(error), !hasAddon);
    this.remoteAddress = path === undefined ? (socket.remoteAddress ?? '') : formatPath(path);
  }

  /** Closes the handshake's socket, unless a link has taken it. */
  protected hangUp(socket: Socket | undefined): void {
    if (this.opened) this.opened.close();
    else socket?.destroy();
  }

  /** The client puts the addresses in the bundle's name, so that both sides bundle the same links despite a NAT. */
  protected writeParameters(privateData: Buffer): FieldValues {
    const { settings, shards } = this.context;
    const addresses = this.isConnectingSide ? ` ${this.control.tcp.localAddress ?? ''} ${this.remoteAddress}` : '';
    this.ownBundle = settings.shardsPerDevice === 1 ? shards.id + addresses : undefined;
    return writeParameters(settings, privateData, this.ownBundle);
  }

  /** Both sides come to the same result, from frames that TLS has protected. */
  protected agreeOnEncryption(peer: TransportParameters): void {
    const { encrypt, recordsPerKey } = this.context.settings;
    const isOn = this.session !== undefined && (encrypt || !peer.allowsPlain);
    this.recordsPerKey = isOn ? Math.min(recordsPerKey, peer.recordsPerKey) : undefined;
  }

  protected setup(
    { name, device }: Omit<DeviceChoice, 'label'>,
    token: Buffer,
    signal: AbortSignal,
    slot?: RailSlot,
  ): LinkSetup {
    const { fd, tcp } = this.control;
    const recordsPerKey = device.staysOnHost ? undefined : this.recordsPerKey;
    const path = (this.peerPath = new PeerPath(this.context.paths));
    return {
      engineId: this.context.shards.id,
      socket: fd,
      localAddress: tcp.localAddress ?? '',
      listenerPort: this.listenerPort,
      deviceName: name,
      token,
      secrets: recordsPerKey === undefined ? undefined : this.session?.linkSecrets(token, recordsPerKey),
      signal,
      takeSocket: () => this.control.takeSocket(),
      findPath: (own, peer, pkey) => path.find(own, peer, signal, pkey),
      findHca: (hcaName, open) => this.context.shards.findHca({ device, slot }, hcaName, open),
    };
  }

  protected railSetup(rails: RailSet, index: number, token: Buffer, signal: AbortSignal): LinkSetup {
    const { device, plan, recordsPerKey } = rails.parameters;
    this.recordsPerKey = recordsPerKey;
    return this.setup({ device, name: plan[index].portName }, token, signal, rails.slotOf(index));
  }

  /**
   * Runs the path test, and creates the connection if it passes. This and `testRail` own the endpoint, even on a throw.
   */
  protected testLink(
    device: Device,
    endpoint: Endpoint,
    { token, secrets }: LinkSetup,
    parameters: TransportParameters,
    onConnected: OnConnected,
  ): Promise<Connection> {
    this.commitTo(device, endpoint);
    const bundleName = this.ownBundle && parameters.bundle && `${this.ownBundle}/${parameters.bundle}`;
    const link = this.context.shards.addLink(
      device,
      { ...endpoint, secrets },
      this.timeoutsFor(device, parameters),
      bundleName,
    );
    const result = this.test(link, { device, token }, parameters, onConnected);
    this.peerPath?.follow(result);
    return result;
  }

  /** `testRails` must follow at once. */
  protected openRails(
    device: Device,
    plan: readonly PlannedRail[],
    token: Buffer,
    parameters: TransportParameters,
  ): RailSet {
    if (this.abortCause) throw this.abortCause;
    this.control.checkOpen();
    const { context, isConnectingSide, recordsPerKey } = this;
    if (!(context.shards instanceof ShardSet)) throw needsAddon('A rail');
    // Without TLS the token is all that only the two sides have.
    const secret = this.session?.railSecret(token) ?? token;
    const timeouts = this.timeoutsFor(device, parameters);
    return new RailSet(context.shards, { device, plan, token, secret, recordsPerKey, timeouts, isConnectingSide });
  }

  /** As `testLink`, through the bond. */
  protected testRails(
    rails: RailSet,
    attached: Promise<unknown>,
    parameters: TransportParameters,
    onConnected: OnConnected,
  ): Promise<Connection> {
    return this.test({ ...rails.link, attached }, { ...rails.parameters, rails }, parameters, onConnected);
  }

  protected testRail(
    rails: RailSet,
    index: number,
    endpoint: Endpoint,
    { token, secrets }: LinkSetup,
  ): NewRail['result'] {
    this.commitTo(rails.parameters.device, endpoint);
    const rail = (this.pathTest = rails.addRail(index, { ...endpoint, secrets }, token));
    this.attaching = rail.attached;
    this.peerPath?.follow(rail.result);
    return rail.result;
  }

  private timeoutsFor({ firstAnswerMs, takesSocket }: Device, parameters: TransportParameters): Timeouts {
    const leftMs = Math.max(Math.ceil(this.answerByMs - monotonicMs()), MIN_PEER_TIMEOUT_MS);
    const firstMs = this.isConnectingSide && firstAnswerMs ? Math.min(firstAnswerMs, leftMs) : undefined;
    const speaksSecond = takesSocket && !this.isConnectingSide;
    return { ownMs: this.context.settings.peerTimeoutMs, peerMs: parameters.peerTimeoutMs, firstMs, speaksSecond };
  }

  private commitTo(device: Device, endpoint: Endpoint): void {
    if (this.abortCause) {
      void closeEndpoint(endpoint);
      throw this.abortCause;
    }
    // From here on node:net must not read ahead into the link's bytes.
    if (device.takesSocket) this.control.close();
  }

  private test(
    { end: link, attached }: { end: HandshakeResult['link']; attached: Promise<unknown> },
    { device, token, rails }: { device: Device; token: Buffer; rails?: RailSet },
    { privateData, maxMessageBytes }: TransportParameters,
    onConnected: OnConnected,
  ): Promise<Connection> {
    const { context, isConnectingSide, remoteAddress, skipped } = this;
    const onProven = (): Connection => {
      const connection = context.adopt({
        link,
        rails,
        isConnectingSide,
        remoteAddress,
        privateData,
        maxMessageBytes: Math.min(maxMessageBytes, context.settings.maxMessageBytes),
        device,
        cipher: this.recordsPerKey === undefined || device.staysOnHost ? undefined : CIPHER_NAME,
        peerCertificate: this.session?.peerCertificate,
        skipped: reportedSkips(skipped, device),
      });
      onConnected(connection);
      return connection;
    };
    const test = new PathTest(link, {
      attached,
      isConnectingSide,
      token,
      pathTestBytes: device.pathTestBytes,
      onProven,
    });
    this.attaching = attached;
    this.pathTest = test;
    return test.result;
  }
}

/** One for each device. Without the addon, that is the reason for all others, and for tcp in a shard. */
function reportedSkips(skipped: readonly Skip[], { kind, reportedAs }: Device): Skip[] {
  const firsts = skipped.filter(({ device }, index) => skipped.findIndex((skip) => skip.device === device) === index);
  if (hasAddon) return firsts.filter(({ device }) => device !== reportedAs);
  const lacking = (device: string): Skip => ({ device, reason: needsAddon(device).message });
  const others = firsts.map((skip) => (skip.device.split(':')[0] === kind ? skip : lacking(skip.device)));
  return [...others, lacking(`native ${kind}`)];
}
