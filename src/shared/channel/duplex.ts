import { Duplex } from 'node:stream';
import type { Stream } from './api.js';
import type { ReceiverRole } from './receiver-role.js';

const HIGH_WATER_BYTES = 64 * 1024;
/** Bytes have no boundaries to keep, and the peer need not assemble messages of this size. */
const PIECE_BYTES = 1024 * 1024;

type Callback = (error?: Error | null) => void;

/** A stream as bytes. */
export class StreamDuplex extends Duplex {
  private readonly pieceBytes: number;
  private peerEnded = false;
  private owedBytes = 0;
  private readonly actions: (() => void)[] = [];
  /** Held back until what had arrived has been read. */
  private failure: Error | undefined = undefined;

  constructor(
    private readonly stream: Stream,
    private readonly receiver: ReceiverRole,
    maxMessageBytes: number,
    /** Told whether written bytes wait in here. */
    private readonly onBuffering: (buffers: boolean) => void,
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

  /** Runs `action` once the stream has taken all that has been written so far, or never will. */
  afterBuffered(action: () => void): void {
    if (this.destroyed || this.writableLength === 0) return action();
    this.owedBytes = Math.max(this.owedBytes, this.writableLength);
    this.actions.push(action);
    while (this.writableCorked > 0) this.uncork();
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
    const byteCount = chunks.reduce((sum, { chunk }) => sum + chunk.length, 0);
    this.onBuffering(true);
    this.writeAll(chunks.map(({ chunk }) => chunk)).then(() => {
      const isPaid = this.actions.length > 0 && (this.owedBytes -= byteCount) <= 0;
      if (isPaid || this.writableLength === byteCount) this.onBuffering(false);
      if (isPaid) this.runActions();
      callback();
    }, callback);
  }

  override _final(callback: Callback): void {
    this.stream.end();
    // Finishing destroys the stream, which would drop what `send` queued before this Duplex was made.
    if (this.stream.queuedBytes === 0) callback();
    else this.stream.flush().then(() => callback(), callback);
  }

  override _destroy(error: Error | null, callback: Callback): void {
    this.stream.destroy();
    this.runActions();
    callback(error);
  }

  private runActions(): void {
    for (const action of this.actions.splice(0)) action();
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
