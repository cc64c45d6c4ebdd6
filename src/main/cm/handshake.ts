import type { Socket } from 'node:net';
import { PathTest } from '../../shared/channel/path-test.js';
import { closeEndpoint, type Device, type Endpoint, type Meeting } from '../../shared/devices/device.js';
import type { Patience } from '../../shared/link/heartbeat.js';
import type { FieldValues } from '../../shared/wire/handshake.js';
import type { Connection } from '../api.js';
import type { PlannedRail } from '../rails/plan.js';
import { RailSet } from '../rails/rail-set.js';
import type { DeviceChoice } from '../settings.js';
import type { NewLink } from '../shards/engine-host.js';
import type { NewRail, RailSeat } from '../shards/rail-host.js';
import { type Manager, type Skip, type Terms, writeTerms } from './agreement.js';
import { Conversation } from './conversation.js';
import { PeerPath } from './peer-path.js';

export const NOT_LISTED_BY_PEER = 'the peer does not list it in its devices';

/** Called with the new connection, before anything is delivered to it. */
type OnConnected = (connection: Connection) => void;

/** What both sides of a handshake do alike. */
export abstract class Handshake {
  protected readonly skipped: Skip[] = [];
  protected remoteAddress = '';
  protected abortion: Error | undefined = undefined;
  protected pathTest: { abort(cause: Error): void } | undefined = undefined;
  /** Settles when the shard has the latest link. */
  protected attaching: Promise<unknown> | undefined = undefined;
  /** The connecting side has none until an address has answered. */
  private opened: Conversation | undefined = undefined;
  private ownBundle: string | undefined = undefined;
  /** Of the latest meeting. */
  private peerPath: PeerPath | undefined = undefined;

  constructor(
    protected readonly manager: Manager,
    private readonly isConnectingSide: boolean,
  ) {}

  abort(cause: Error): void {
    this.abortion ??= cause;
    this.opened?.abort(cause);
    this.pathTest?.abort(cause);
  }

  protected abstract explainHangUp(error: NodeJS.ErrnoException | undefined): Error;

  protected get conversation(): Conversation {
    if (!this.opened) throw new Error('The handshake has no socket yet.');
    return this.opened;
  }

  protected begin(socket: Socket): void {
    this.opened = new Conversation(socket, (error) => this.explainHangUp(error));
    this.remoteAddress = socket.remoteAddress ?? '';
  }

  /** The connecting side names the addresses, so that a NAT between the two cannot make them count differently. */
  protected writeTerms(privateData: Buffer): FieldValues {
    const { settings, shards } = this.manager;
    const route = this.isConnectingSide ? ` ${this.conversation.socket.localAddress ?? ''} ${this.remoteAddress}` : '';
    this.ownBundle = settings.shardsPerDevice === 1 ? shards.id + route : undefined;
    return writeTerms(settings, privateData, this.ownBundle);
  }

  protected meeting(
    { name, device }: Omit<DeviceChoice, 'label'>,
    token: Buffer,
    signal: AbortSignal,
    seat?: RailSeat,
  ): Meeting {
    const { fd, socket } = this.conversation;
    const path = (this.peerPath = new PeerPath(this.manager.paths));
    return {
      socket: fd,
      localAddress: socket.localAddress ?? '',
      deviceName: name,
      token,
      signal,
      findPath: (own, peer, pkey) => path.find(own, peer, signal, pkey),
      findStation: (stationName, open) => this.manager.shards.findStation({ device, seat }, stationName, open),
    };
  }

  protected railMeeting(rails: RailSet, index: number, token: Buffer, signal: AbortSignal): Meeting {
    const { device, plan } = rails.terms;
    return this.meeting({ device, name: plan[index].portName }, token, signal, rails.seatOf(index));
  }

  /** Makes the connection, if the link passes. This and `testRail` own the endpoint, also if they throw. */
  protected testLink(
    device: Device,
    endpoint: Endpoint,
    token: Buffer,
    terms: Terms,
    onConnected: OnConnected,
  ): Promise<Connection> {
    this.commitTo(device, endpoint);
    const bundleName = this.ownBundle && terms.bundle && `${this.ownBundle}/${terms.bundle}`;
    const link = this.manager.shards.addLink(device, endpoint, this.patienceFor(device, terms), bundleName);
    const result = this.test(link, { device, token }, terms, onConnected);
    this.peerPath?.follow(result);
    return result;
  }

  /** `testRails` must follow at once. */
  protected openRails(device: Device, plan: readonly PlannedRail[], token: Buffer, terms: Terms): RailSet {
    if (this.abortion) throw this.abortion;
    const { manager, isConnectingSide } = this;
    const { secret } = manager.settings;
    const patience = this.patienceFor(device, terms);
    return new RailSet(manager.shards, { device, plan, token, secret, patience, isConnectingSide });
  }

  /** As `testLink`, through the bond. */
  protected testRails(
    rails: RailSet,
    attached: Promise<unknown>,
    terms: Terms,
    onConnected: OnConnected,
  ): Promise<Connection> {
    return this.test({ ...rails.link, attached }, { ...rails.terms, rails }, terms, onConnected);
  }

  protected testRail(rails: RailSet, index: number, endpoint: Endpoint, token: Buffer): NewRail['result'] {
    this.commitTo(rails.terms.device, endpoint);
    const rail = (this.pathTest = rails.addRail(index, endpoint, token));
    this.attaching = rail.attached;
    this.peerPath?.follow(rail.result);
    return rail.result;
  }

  private patienceFor({ firstAnswerMs }: Device, terms: Terms): Patience {
    const firstMs = this.isConnectingSide ? firstAnswerMs : undefined;
    return { ownMs: this.manager.settings.peerTimeoutMs, peerMs: terms.peerTimeoutMs, firstMs };
  }

  private commitTo(device: Device, endpoint: Endpoint): void {
    if (this.abortion) {
      void closeEndpoint(endpoint);
      throw this.abortion;
    }
    // From here on node:net must not read ahead into the link's bytes.
    if (device.takesSocket) this.conversation.socket.destroy();
  }

  private test(
    { end: link, attached }: NewLink,
    { device, token, rails }: { device: Device; token: Buffer; rails?: RailSet },
    { privateData, maxMessageBytes }: Terms,
    onConnected: OnConnected,
  ): Promise<Connection> {
    const { manager, isConnectingSide, remoteAddress, skipped } = this;
    const onProven = (): Connection => {
      const connection = manager.adopt({
        link,
        rails,
        isConnectingSide,
        remoteAddress,
        privateData,
        maxMessageBytes: Math.min(maxMessageBytes, manager.settings.maxMessageBytes),
        device: device.kind,
        skipped,
      });
      onConnected(connection);
      return connection;
    };
    const test = new PathTest(link, { attached, isConnectingSide, token, probeBytes: device.probeBytes, onProven });
    this.attaching = attached;
    this.pathTest = test;
    return test.result;
  }
}
