import type { Server, Socket } from 'node:net';
import { protocolError, ShardwireError } from '../../shared/base/errors.js';
import {
  decodeFrame,
  encodeFrame,
  type FieldValues,
  type Frame,
  type FrameType,
  MAX_FRAME_BYTES,
} from '../../shared/wire/handshake.js';

export const MAX_REASON_LENGTH = 500;

/** Sends and receives control frames on one TCP socket. Once it has failed, every `receive` rejects with the cause. */
export class ControlChannel {
  maxFrameBytes = MAX_FRAME_BYTES;
  private unread: Buffer = Buffer.alloc(0);
  private failure: Error | undefined = undefined;
  private wake: (() => void) | undefined = undefined;

  constructor(
    readonly socket: Socket,
    private readonly explain: (error: NodeJS.ErrnoException | undefined) => Error,
  ) {
    socket.setNoDelay(true);
    socket.on('data', (bytes: Buffer) => {
      // A side sends at most two frames without waiting for an answer.
      if (this.unread.length + bytes.length > 2 * this.maxFrameBytes) {
        this.abort(protocolError('it sent more than a handshake holds'));
        return;
      }
      this.unread = Buffer.concat([this.unread, bytes]);
      this.wake?.();
    });
    socket.on('error', (error) => this.fail(explain(error)));
    socket.on('close', () => this.fail(explain(undefined)));
  }

  get fd(): number {
    this.checkOpen();
    return descriptorOf(this.socket);
  }

  checkOpen(): void {
    if (this.socket.destroyed) throw this.failure ?? this.explain(undefined);
  }

  /** Resolves when the frame has been written, or cannot be. */
  send(type: FrameType, fields: FieldValues = {}): Promise<void> {
    return new Promise((resolve) => this.socket.write(encodeFrame(type, fields), () => resolve()));
  }

  /** One call at a time. An `error` frame rejects. */
  async receive(...expected: FrameType[]): Promise<Frame> {
    let frame = decodeFrame(this.unread, this.maxFrameBytes);
    while (!frame) {
      if (this.failure) throw this.failure;
      await new Promise<void>((resolve) => (this.wake = resolve));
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
    this.socket.destroy();
  }

  private fail(cause: Error): void {
    this.failure ??= cause;
    this.wake?.();
  }
}

/** node:net does not make it public. */
export function descriptorOf(open: Socket | Server): number {
  return (open as unknown as { _handle: { fd: number } })._handle.fd;
}

/** Without control characters, since it ends up in logs and terminals. */
export function readReason(frame: Frame): string {
  return frame
    .text('reason')
    .slice(0, MAX_REASON_LENGTH)
    .replace(/\p{Cc}/gu, ' ');
}

/** The codes that mean the same on both sides. */
const SHARED_CODES = ['ERR_AUTH', 'ERR_PROTOCOL', 'ERR_NO_RESOURCES'];

class PeerError extends ShardwireError {
  constructor(frame: Frame) {
    const code = SHARED_CODES.find((shared) => shared === frame.text('code')) ?? 'ERR_UNREACHABLE';
    super(code, `The peer ended the handshake, saying: ${readReason(frame)}`);
  }
}
