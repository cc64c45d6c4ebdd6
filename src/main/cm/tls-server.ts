import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { Server, TLSSocket } from 'node:tls';
import { protocolError } from '../../shared/base/errors.js';
import { PROTOCOL_NAME } from '../../shared/wire/handshake.js';
import type { Credentials } from '../credentials.js';
import type { ControlChannel } from './control-channel.js';
import { certificateError, explainServerFailure, mismatchError } from './tls-errors.js';
import { loadTls, preSharedKeyOf, SECRET_IDENTITY, TLS_OPTIONS, TlsSession } from './tls-session.js';

/** A client that has been authenticated. */
export interface Admitted {
  readonly session?: TlsSession;
  /** If it is a rail, which has shown only that it has this bond's secret. */
  readonly bondId?: string;
}

interface PendingHandshake {
  resolve(socket: TLSSocket): void;
  reject(error: Error): void;
  onUnknownRail(): void;
}

/** The listening side's TLS handshakes, on sockets that others have accepted. */
export class TlsServer {
  private server: Server | undefined = undefined;
  /** By TCP socket. */
  private readonly handshakes = new WeakMap<Socket, PendingHandshake>();
  /** Of the last pre-shared key that each handshake was given. */
  private readonly identities = new WeakMap<TLSSocket, string>();

  constructor(
    private readonly credentials: Credentials,
    private readonly findRailSecret: (bondId: string) => Buffer | undefined,
  ) {}

  async accept(control: ControlChannel): Promise<Admitted> {
    let isUnknownRail = false;
    const begin = (carrier: Duplex): Promise<TLSSocket> =>
      new Promise((resolve, reject) => {
        const handshake = { resolve, reject, onUnknownRail: () => (isUnknownRail = true) };
        this.serverFor(carrier, handshake).emit('connection', carrier);
      });
    const socket = await control.startTls(begin, (cause) =>
      isUnknownRail ? mismatchError('rail', cause) : explainServerFailure(cause),
    );
    if (socket.alpnProtocol !== PROTOCOL_NAME) throw protocolError('it speaks TLS, but not shardwire');
    const identity = this.identities.get(socket);
    if (identity !== undefined && socket.isSessionReused())
      return { session: new TlsSession(socket, false), bondId: identity === SECRET_IDENTITY ? undefined : identity };
    if (!this.credentials.certificates) throw mismatchError();
    const certificate = socket.getPeerX509Certificate();
    if (socket.authorized && certificate) return { session: new TlsSession(socket, false, certificate) };
    // The client sends its first frame at once. Closing with that unread would reset the socket, ahead of the reason.
    await control.peek();
    throw certificate ? certificateError(socket, certificate) : mismatchError();
  }

  /** node:tls does not make public which carrier a socket has, and keeps that only of a TCP socket. */
  private serverFor(carrier: Duplex, handshake: PendingHandshake): Server {
    if (!(carrier instanceof Socket)) return this.createServer(() => handshake);
    this.handshakes.set(carrier, handshake);
    return (this.server ??= this.createServer(this.handshakeByParent));
  }

  private readonly handshakeByParent = (socket: TLSSocket): PendingHandshake | undefined =>
    this.handshakes.get((socket as unknown as { _parent: Socket })._parent);

  private createServer(handshakeOf: (socket: TLSSocket) => PendingHandshake | undefined): Server {
    const { certificates } = this.credentials;
    return loadTls()
      .createServer({
        ...(certificates?.options ?? { ...TLS_OPTIONS, ca: [] }),
        ALPNProtocols: [PROTOCOL_NAME],
        requestCert: certificates !== undefined,
        // `accept` judges the client itself, in order to tell it why it is refused.
        rejectUnauthorized: false,
        pskCallback: (socket, identity) => this.findKey(socket, identity, handshakeOf(socket)),
      })
      .on('secureConnection', (socket) => handshakeOf(socket)?.resolve(socket.on('error', () => undefined)))
      .on('tlsClientError', (error, socket) => handshakeOf(socket)?.reject(error));
  }

  private findKey(socket: TLSSocket, identity: string, handshake: PendingHandshake | undefined): Buffer | null {
    const secret = identity === SECRET_IDENTITY ? this.credentials.secret : this.findRailSecret(identity);
    if (!secret && identity !== SECRET_IDENTITY) handshake?.onUnknownRail();
    if (!secret) return null;
    this.identities.set(socket, identity);
    return preSharedKeyOf(secret);
  }
}
