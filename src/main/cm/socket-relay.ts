import type { Socket } from 'node:net';
import { Duplex } from 'node:stream';

/** Stands for a socket until a link takes that over. node:tls never gives back a socket that it has been given itself. */
export class SocketRelay extends Duplex {
  private isTaken = false;

  constructor(private readonly socket: Socket) {
    super({ allowHalfOpen: false });
    socket.on('data', this.onData).on('error', this.onError).on('close', this.onClose);
  }

  /** What arrives from now on waits in the socket. */
  stopReading(): void {
    this.socket.pause().off('data', this.onData);
  }

  /** Ends the relay, and leaves the socket open and paused. */
  handOver(): Socket {
    this.isTaken = true;
    this.stopReading();
    this.destroy();
    return this.socket
      .off('close', this.onClose)
      .off('error', this.onError)
      .on('error', () => undefined);
  }

  override _read(): void {
    // The control channel limits what a peer may send.
  }

  override _write(bytes: Buffer, _encoding: string, done: (error?: Error | null) => void): void {
    this.socket.write(bytes, done);
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    if (!this.isTaken) this.socket.destroy();
    done(error);
  }

  private readonly onData = (bytes: Buffer): void => void this.push(bytes);
  private readonly onError = (error: Error): void => void this.destroy(error);
  private readonly onClose = (): void => void this.push(null);
}
