import type { Socket } from 'node:net';
import { Claim, Commit, type TxQueue } from '../../link/transport.js';
import { type Block, EMPTY_BLOCK } from '../../memory/block.js';
import { CipherSize } from '../../wire/cipher-record.js';
import { HEADER_BYTES } from '../../wire/fragment.js';
import type { StreamCiphers } from '../encryption/stream-ciphers.js';
import { releaseBlock, takeBlock } from './blocks.js';

/** What a link holds for its socket, as on a shard. */
const BUDGET_BYTES = 4.25 * 1024 * 1024;
/** Batched fragments leave without waiting for the turn's end once there is this much of them. */
const BATCH_BYTES = 128 * 1024;

/** Gathers fragments back to back in a block, and writes each block to a socket in one call. */
export class NetWriter implements TxQueue {
  /** With headers. */
  bytesSent = 0;
  /** A sender is appending to the last fragment, so nothing can follow that yet. */
  isOpen = false;
  private readonly claimed = new Claim(EMPTY_BLOCK, false);
  private block = EMPTY_BLOCK;
  private filled = 0;
  /** The size of the blocks that the socket has yet to write. */
  private heldBytes = 0;
  private wantsRoom = false;

  constructor(
    private readonly socket: Socket,
    private readonly ciphers: StreamCiphers | undefined,
    private readonly onWritten: (hasMadeRoom: boolean) => void,
  ) {}

  hasRoom(payloadBytes: number): boolean {
    const hasRoom = this.heldBytes === 0 || this.heldBytes + this.filled + payloadBytes <= BUDGET_BYTES;
    this.wantsRoom ||= !hasRoom;
    return hasRoom;
  }

  claim(payloadBytes: number, wishBytes: number): Claim | undefined {
    return this.hasRoom(payloadBytes) ? this.reserve(wishBytes) : undefined;
  }

  /** As `claim`, whatever the link holds already. */
  reserve(payloadBytes: number): Claim {
    const { claimed } = this;
    const neededBytes = HEADER_BYTES + payloadBytes;
    if (this.filled + neededBytes > this.block.bytes.length) {
      // One that has filled a block is likely to fill more.
      const minBytes = this.filled > 0 ? Math.max(neededBytes, BATCH_BYTES) : neededBytes;
      this.write();
      this.block = takeBlock(minBytes);
    }
    claimed.block = this.block;
    claimed.offset = this.filled;
    claimed.payloadCapacity = payloadBytes;
    return claimed;
  }

  commit(payloadBytes: number, how: Commit): void {
    if (how === Commit.Open) this.isOpen = true;
    else this.sealed(payloadBytes);
    if (how === Commit.Urgent) this.flush();
  }

  sealed(payloadBytes: number): void {
    this.isOpen = false;
    this.filled += HEADER_BYTES + payloadBytes;
    this.bytesSent += HEADER_BYTES + payloadBytes;
    if (this.filled >= BATCH_BYTES) this.flush();
  }

  /** While the socket is full the block goes on filling, and `onWritten` follows. */
  flush(): void {
    if (this.socket.writableLength === 0) this.write();
  }

  /** Hands the socket all that has been committed, unless a fragment is open. */
  write(): void {
    const { block, filled, ciphers } = this;
    if (filled === 0 || this.isOpen) return;
    // This may fail to allocate, and must then leave the fragments where they are.
    const records = ciphers && takeBlock(encryptedBytes(filled));
    if (records) encrypt(ciphers, records, block.bytes.subarray(0, filled));
    this.block = this.claimed.block = EMPTY_BLOCK;
    this.filled = 0;
    if (!records) return this.send(block, filled);
    releaseBlock(block);
    this.send(records, encryptedBytes(filled));
  }

  private send(block: Block, byteCount: number): void {
    const { socket } = this;
    // The link is over, which reading shows. A write would destroy the socket, with what it has yet to give.
    if (!socket.writable) return releaseBlock(block);
    this.heldBytes += block.bytes.length;
    socket.write(block.bytes.subarray(0, byteCount), (error) => {
      this.heldBytes -= block.bytes.length;
      if (error) return;
      releaseBlock(block);
      const hasMadeRoom = this.wantsRoom && this.heldBytes <= BUDGET_BYTES / 2;
      if (hasMadeRoom) this.wantsRoom = false;
      this.onWritten(hasMadeRoom);
    });
  }
}

function encryptedBytes(plaintextBytes: number): number {
  return plaintextBytes + Math.ceil(plaintextBytes / CipherSize.MaxPlaintext) * CipherSize.Overhead;
}

function encrypt(ciphers: StreamCiphers, records: Block, plaintext: Uint8Array): void {
  for (let from = 0; from < plaintext.length; from += CipherSize.MaxPlaintext) {
    const length = Math.min(plaintext.length - from, CipherSize.MaxPlaintext);
    ciphers.encrypt(0, records, encryptedBytes(from), plaintext, from, length);
  }
}
