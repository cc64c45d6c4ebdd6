import { Commit, type Transport } from '../link/transport.js';
import { type Block, EMPTY_BLOCK } from '../memory/block.js';
import { HEADER_BYTES, Kind, markOpen, seal, tryGrow, writeHeader } from '../wire/fragment.js';
import { clearPadding, RECORD_HEADER_BYTES, recordBytes, writeRecordHeader } from '../wire/record.js';
import type { Payload } from './payload.js';

/** The room that an open fragment asks for: little at first, more when one stream sends again and again. */
const FIRST_PACK_BYTES = 2 * 1024;
const FULL_PACK_BYTES = 64 * 1024;
/** Beyond this size a message gains nothing from company, and would leave much of a fragment empty. */
export const LARGEST_PACKED_BYTES = 16 * 1024;

export const NO_STREAM = -1;

/** Turns payloads into fragments. The first message of a turn leaves at once; later ones are packed. */
export class FragmentWriter {
  /** The stream that the open fragment belongs to, if there is one. */
  packing = NO_STREAM;
  private block: Block = EMPTY_BLOCK;
  private at = 0;
  private length = 0;
  private capacity = 0;
  /** The stream that last sent in this turn. */
  private latest = NO_STREAM;

  constructor(private readonly transport: Transport) {}

  /** Adds a message to the open fragment. Returns the bytes of its record, or 0 if it has to go another way. */
  pack(message: Uint8Array): number {
    const { length } = this;
    const size = recordBytes(message.length);
    if (size > this.capacity - length) return 0;
    const { words, bytes } = this.block;
    const record = this.at + HEADER_BYTES + length;
    clearPadding(words, record + size);
    writeRecordHeader(words, record, message.length);
    bytes.set(message, record + RECORD_HEADER_BYTES);
    if (tryGrow(words, this.at, length, length + size)) {
      this.length = length + size;
      return size;
    }
    this.seal();
    return 0;
  }

  /**
   * Sends a Data fragment with `byteCount` bytes of the payload. Returns how many it took: fewer when memory is
   * short, 0 when there is no room. Packing may then add messages until the fragment has `creditBytes`.
   */
  writeData(stream: number, payload: Payload, byteCount: number, creditBytes: number): number {
    this.seal();
    const { transport, latest } = this;
    const packs = latest !== NO_STREAM && byteCount === payload.remainingBytes && byteCount <= LARGEST_PACKED_BYTES;
    const packBytes = packs ? Math.min(latest === stream ? FULL_PACK_BYTES : FIRST_PACK_BYTES, creditBytes) : 0;
    const claim = transport.claim(byteCount, Math.max(byteCount, packBytes));
    if (!claim) return 0;

    const { block, offset, payloadCapacity } = claim;
    const length = Math.min(byteCount, payloadCapacity);
    writeHeader(block.words, offset, Kind.Data, stream, length);
    payload.moveTo(block, offset + HEADER_BYTES, length);
    this.latest = stream;
    if (length < payloadCapacity) {
      markOpen(block.words, offset);
      this.packing = stream;
      this.block = block;
      this.at = offset;
      this.length = length;
      this.capacity = payloadCapacity;
      transport.commit(length, Commit.Open);
    } else {
      transport.commit(length, latest === NO_STREAM ? Commit.Urgent : Commit.Batched);
    }
    if (latest === NO_STREAM) transport.requestTurnEnd();
    return length;
  }

  /** Sends one fragment of any other kind, with as much of the payload as fits. False when there is no room. */
  writeControl(kind: Kind, subject: number, payload?: Payload): boolean {
    this.seal();
    const byteCount = payload?.remainingBytes ?? 0;
    const claim = this.transport.claim(byteCount, byteCount);
    if (!claim) return false;
    writeHeader(claim.block.words, claim.offset, kind, subject, claim.payloadCapacity);
    payload?.moveTo(claim.block, claim.offset + HEADER_BYTES, claim.payloadCapacity);
    this.transport.commit(claim.payloadCapacity, Commit.Control);
    return true;
  }

  hasRoom(byteCount: number): boolean {
    this.seal();
    return this.transport.hasRoom(byteCount);
  }

  seal(): void {
    if (this.packing === NO_STREAM) return;
    this.packing = NO_STREAM;
    seal(this.block.words, this.at);
    this.transport.sealed(this.length);
  }

  endTurn(): void {
    this.seal();
    this.latest = NO_STREAM;
  }
}
