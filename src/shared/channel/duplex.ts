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

  override _read(): void {
    this.receiver.setHungry(true);
    this.receiver.catchUp();
  }

  override _writev(chunks: { chunk: Buffer }[], callback: Callback): void {
    this.writeAll(chunks.map(({ chunk }) => chunk)).then(() => callback(), callback);
  }

  override _final(callback: Callback): void {
    this.stream.end();
    callback();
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
    if (cause) this.destroy(cause);
    else if (!this.peerEnded) this.push(null);
    this.peerEnded = true;
  }
}
