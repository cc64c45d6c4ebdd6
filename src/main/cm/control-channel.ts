import type { Server, Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { TLSSocket } from 'node:tls';
import { protocolError, ShardwireError } from '../../shared/base/errors.js';
import { printable } from '../../shared/base/printable.js';
import { NO_SOCKET } from '../../shared/devices/device.js';
import { hasAddon } from '../../shared/native/addon.js';
import {
  decodeFrame,
  encodeFrame,
  type FieldValues,
  type Frame,
  type FrameType,
  MAX_FRAME_BYTES,
} from '../../shared/wire/handshake.js';
import { SocketRelay } from './socket-relay.js';

export const MAX_REASON_LENGTH = 500;

/**
 * Sends and receives control frames on one TCP socket, in the clear or in TLS. Once it has failed, every `receive` rejects
 * with the cause.
 */
export class ControlChannel {
  maxFrameBytes = MAX_FRAME_BYTES;
  /** The carrier, or the TLS socket over it. Destroying either destroys both, and writes no alert. */
  socket: Duplex;
  private readonly carrier: Socket | SocketRelay;
  private unread: Buffer = Buffer.alloc(0);
  private failure: Error | undefined = undefined;
  private wake: (() => void) | undefined = undefined;

  constructor(
    readonly tcp: Socket,
    private readonly explain: (error: NodeJS.ErrnoException | undefined) => Error,
    /** Whether `takeSocket` may be called. */
    mayBeTaken = false,
  ) {
    tcp.setNoDelay(true);
    this.socket = this.carrier = mayBeTaken ? new SocketRelay(tcp) : tcp;
    this.socket.on('data', this.onData).on('error', this.onError);
    this.socket.on('close', () => this.fail(explain(undefined)));
  }

  get fd(): number {
    this.checkOpen();
    return descriptorOf(this.tcp);
  }

  /** The first bytes that the peer has sent, which stay unread. */
  async peek(): Promise<Buffer> {
    while (this.unread.length === 0) await this.nextEvent();
    return this.unread;
  }

  /** Goes on in the TLS socket that `begin` makes of the carrier. A failure in TLS is for `explainTls`. */
  async startTls(
    begin: (carrier: Duplex) => Promise<TLSSocket>,
    explainTls: (error: NodeJS.ErrnoException) => Error,
  ): Promise<TLSSocket> {
    this.checkOpen();
    this.carrier.pause().off('data', this.onData);
    if (this.unread.length > 0) this.carrier.unshift(this.unread);
    this.unread = Buffer.alloc(0);
    let secured: TLSSocket | undefined;
    begin(this.carrier).then(
      (socket) => {
        this.socket = secured = socket.on('data', this.onData).on('error', this.onError);
        this.wake?.();
      },
      (error: unknown) => this.abort(isTlsError(error) ? explainTls(error) : this.explain(error as Error)),
    );
    while (!secured) await this.nextEvent();
    return secured;
  }

  /** Leaves all that the peer sends from now on in the kernel, for the link that takes the socket over. */
  stopReading(): void {
    if (this.carrier instanceof SocketRelay) this.carrier.stopReading();
    else if (!this.tcp.destroyed) handleOf(this.tcp).readStop();
  }

  /** Ends the channel, and leaves the TCP socket open. */
  takeSocket(): Socket {
    if (this.carrier instanceof SocketRelay) return this.carrier.handOver();
    throw new Error('The control channel has no relay.');
  }

  close(): void {
    this.socket.destroy();
    this.carrier.destroy();
  }

  checkOpen(): void {
    if (this.socket.destroyed || this.tcp.destroyed) throw this.failure ?? this.explain(undefined);
  }

  /** Resolves when the frame has been written, or cannot be. */
  send(type: FrameType, fields: FieldValues = {}): Promise<void> {
    return new Promise((resolve) => this.socket.write(encodeFrame(type, fields), () => resolve()));
  }

  /** One call at a time. An `error` frame rejects. */
  async receive(...expected: FrameType[]): Promise<Frame> {
    let frame = decodeFrame(this.unread, this.maxFrameBytes);
    while (!frame) {
      await this.nextEvent();
      frame = decodeFrame(this.unread, this.maxFrameBytes);
    }
    this.unread = this.unread.subarray(frame.byteLength);
    if (frame.type === 'error') throw new PeerError(frame);
    if (expected.some((type) => type === frame.type)) return frame;
    throw protocolError(`it sent "${frame.type.slice(0, 32)}" when "${expected.join('" or "')}" was due`);
  }

  /** Tells the peer why the handshake ends, unless the error came from the peer or the socket has failed. */
  async sendError(error: unknown): Promise<void> {
    if (!(error instanceof ShardwireError) || error instanceof PeerError || this.failure) return;
    await this.send('error', { code: error.code, reason: error.message.slice(0, MAX_REASON_LENGTH) });
  }

  abort(cause: Error): void {
    this.unread = Buffer.alloc(0);
    this.fail(cause);
    this.close();
  }

  private readonly onData = (bytes: Buffer): void => {
    // A side sends at most two frames without waiting for an answer.
    if (this.unread.length + bytes.length > 2 * this.maxFrameBytes)
      return this.abort(protocolError('it sent more than a handshake holds'));
    this.unread = Buffer.concat([this.unread, bytes]);
    this.wake?.();
  };

  private readonly onError = (error: Error): void => {
    if (!isTlsError(error)) return this.fail(this.explain(error));
    this.fail(new ShardwireError('ERR_PROTOCOL', 'Encrypted bytes were changed on the way.', { cause: error }));
    this.close();
  };

  private nextEvent(): Promise<void> {
    if (this.failure) throw this.failure;
    return new Promise((resolve) => (this.wake = resolve));
  }

  private fail(cause: Error): void {
    this.failure ??= cause;
    this.wake?.();
  }
}

/** node:net does not make it public. */
function handleOf(open: Socket | Server): { fd: number; readStop(): void } {
  return (open as unknown as { _handle: ReturnType<typeof handleOf> })._handle;
}

export function descriptorOf(open: Socket | Server): number {
  return hasAddon ? handleOf(open).fd : NO_SOCKET;
}

function isTlsError(error: unknown): error is NodeJS.ErrnoException {
  return /^ERR_(SSL|OSSL|TLS)_/.test((error as NodeJS.ErrnoException).code ?? '');
}

export function readReason(frame: Frame): string {
  return printable(frame.text('reason').slice(0, MAX_REASON_LENGTH));
}

/** The codes that mean the same on both sides. */
const SHARED_CODES = ['ERR_AUTH', 'ERR_PROTOCOL', 'ERR_NO_RESOURCES'];

class PeerError extends ShardwireError {
  constructor(frame: Frame) {
    const code = SHARED_CODES.find((shared) => shared === frame.text('code')) ?? 'ERR_UNREACHABLE';
    super(code, `The peer ended the handshake, saying: ${readReason(frame)}`);
  }
}
