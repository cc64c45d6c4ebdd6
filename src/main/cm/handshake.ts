import type { Socket } from 'node:net';
import { closeEndpoint, type Device, type Endpoint, type Meeting } from '../../shared/devices/device.js';
import type { Connection } from '../api.js';
import type { DeviceChoice } from '../settings.js';
import type { Manager, Skip, Terms } from './agreement.js';
import { Conversation } from './conversation.js';
import { PathTest } from './path-test.js';
import { PeerPath } from './peer-path.js';

export const NOT_LISTED_BY_PEER = 'the peer does not list it in its devices';

/** What both sides of a handshake do alike. */
export abstract class Handshake {
  protected readonly conversation: Conversation;
  protected readonly skipped: Skip[] = [];
  protected remoteAddress = '';
  protected abortion: Error | undefined = undefined;
  protected pathTest: PathTest<Connection> | undefined = undefined;
  /** Settles when the shard has the latest link. */
  protected attaching: Promise<void> | undefined = undefined;
  /** Of the latest meeting. */
  private peerPath: PeerPath | undefined = undefined;

  constructor(
    protected readonly manager: Manager,
    socket: Socket,
    private readonly isConnectingSide: boolean,
  ) {
    this.conversation = new Conversation(socket, (error) => this.explainHangUp(error));
  }

  abort(cause: Error): void {
    this.abortion ??= cause;
    this.conversation.abort(cause);
    this.pathTest?.abort(cause);
  }

  protected abstract explainHangUp(error: NodeJS.ErrnoException | undefined): Error;

  /** Called with the new connection, before anything is delivered to it. */
  protected abstract onConnected(connection: Connection): void;

  protected meeting({ name, device }: DeviceChoice, token: Buffer, signal: AbortSignal): Meeting {
    const { fd, socket } = this.conversation;
    const path = (this.peerPath = new PeerPath(this.manager.paths));
    return {
      socket: fd,
      localAddress: socket.localAddress ?? '',
      deviceName: name,
      token,
      signal,
      findPath: (own, peer, pkey) => path.find(own, peer, signal, pkey),
      findStation: (stationName, open) => this.manager.shards.findStation(device, stationName, open),
    };
  }

  /** Owns the endpoint, also if it throws. */
  protected startPathTest(device: Device, endpoint: Endpoint, token: Buffer, terms: Terms): PathTest<Connection> {
    const { manager, isConnectingSide, remoteAddress, skipped, peerPath } = this;
    if (this.abortion) {
      void closeEndpoint(endpoint);
      throw this.abortion;
    }
    // From here on node:net must not read ahead into the link's bytes.
    if (device.takesSocket) this.conversation.socket.destroy();
    const added = manager.shards.addLink(
      device,
      endpoint,
      terms.peerTimeoutMs,
      isConnectingSide ? device.firstAnswerMs : undefined,
    );
    this.attaching = added.attached;
    this.pathTest = new PathTest(added, {
      isConnectingSide,
      token,
      probeBytes: device.probeBytes,
      onProven: (link) => {
        const maxMessageBytes = Math.min(terms.maxMessageBytes, manager.settings.maxMessageBytes);
        const { privateData } = terms;
        const agreement = {
          link,
          isConnectingSide,
          remoteAddress,
          privateData,
          maxMessageBytes,
          device: device.kind,
          skipped,
        };
        const connection = manager.adopt(agreement);
        this.onConnected(connection);
        return connection;
      },
    });
    peerPath?.follow(this.pathTest.result);
    return this.pathTest;
  }
}
