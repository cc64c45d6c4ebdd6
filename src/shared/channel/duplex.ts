import { Duplex } from 'node:stream';
import type { Stream } from './api.js';
import type { Receiver } from './receiver.js';

const HIGH_WATER_BYTES = 64 * 1024;
/** Bytes have no boundaries to keep, and the peer need not assemble messages of this size. */
const PIECE_BYTES = 1024 * 1024;

type Callback = (error?: Error | null) => void;

/** A stream as bytes. */
export class StreamDuplex extends Duplex {
  private readonly pieceBytes: number;
  private peerEnded = false;
  /** Held back until what had arrived has been read. */
  private failure: Error | undefined = undefined;

  constructor(
    private readonly stream: Stream,
    private readonly receiver: Receiver,
    maxMessageBytes: number,
  ) {
    super({ allowHalfOpen: true, highWaterMark: HIGH_WATER_BYTES });
    this.pieceBytes = Math.max(Math.min(maxMessageBytes, PIECE_BYTES), 1);
    receiver.claim(
      {
        keepsMessages: true,
        take: (message) => {
          if (message.length === 0) return;
          // Before the push, which may call `_read` and ask again.
          receiver.setHungry(false);
          if (this.push(message)) receiver.setHungry(true);
        },
        finish: (cause) => this.finish(cause),
      },
      false,
    );
  }

  /** For a closing connection. True if writes are still buffered here: the stream is then ended behind them. */
  endAfterWrites(): boolean {
    if (this.destroyed || this.writableLength === 0) return false;
    if (!this.writableEnded) this.end();
    return true;
  }

  /** The connection has failed after the peer's last byte, so only the writing half is cut short. */
  failAfterEnd(cause: Error): void {
    const fail = (): void => {
      if (!this.writableFinished) this.destroy(cause);
    };
    if (this.readableEnded) fail();
    else this.once('end', fail);
  }

  override read(size?: number): unknown {
    const chunk: unknown = super.read(size);
    const isStuck = this.readableLength === 0 || (chunk === null && size !== 0);
    if (this.failure && isStuck) process.nextTick(() => this.destroy(this.failure));
    return chunk;
  }

  override _read(): void {
    this.receiver.setHungry(true);
    this.receiver.catchUp();
  }

  override _writev(chunks: { chunk: Buffer }[], callback: Callback): void {
    this.writeAll(chunks.map(({ chunk }) => chunk)).then(() => callback(), callback);
  }

  override _final(callback: Callback): void {
    this.stream.end();
    // Finishing destroys the stream, which would drop what `send` queued before this Duplex was made.
    if (this.stream.queuedBytes === 0) callback();
    else this.stream.drain().then(() => callback(), callback);
  }

  override _destroy(error: Error | null, callback: Callback): void {
    this.stream.destroy();
    callback(error);
  }

  private async writeAll(chunks: readonly Buffer[]): Promise<void> {
    let piece: Buffer[] = [];
    let room = this.pieceBytes;
    for (let rest of chunks) {
      while (rest.length > room) {
        await this.stream.write([...piece, rest.subarray(0, room)]);
        rest = rest.subarray(room);
        piece = [];
        room = this.pieceBytes;
      }
      piece.push(rest);
      room -= rest.length;
    }
    if (room < this.pieceBytes) await this.stream.write(piece);
  }

  private finish(cause: Error | undefined): void {
    if (this.peerEnded) return;
    this.peerEnded = true;
    if (!cause) this.push(null);
    else if (this.readableLength === 0) this.destroy(cause);
    else this.failure = cause;
  }
}
