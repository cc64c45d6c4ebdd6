import { viewWasDetached } from '../../base/errors.js';
import { LinkFailure } from '../../link/link.js';
import type { Block } from '../../memory/block.js';
import { CipherSize } from '../../wire/cipher-record.js';
import { HEADER_BYTES, isValidLength, lengthOf } from '../../wire/fragment.js';
import { plaintextBytesOf, type StreamCiphers } from '../encryption/stream-ciphers.js';
import { ReadBuffer } from './read-buffer.js';

/** Finds the fragments in the chunks that a socket gives, which may be cipher records. */
export class NetReader {
  /** Once it is set, nothing follows the fragments that are whole. */
  failure = LinkFailure.None;
  private readonly fragments = new ReadBuffer();
  private readonly records = new ReadBuffer();

  constructor(private readonly ciphers: StreamCiphers | undefined) {}

  /** Returns whether it has brought plaintext. Anyone on the path can add to a record that never ends. */
  push(chunk: Uint8Array): boolean {
    const { fragments, ciphers } = this;
    if (this.failure) return false;
    const before = fragments.length;
    if (ciphers) this.decrypt(ciphers, chunk);
    else fragments.append(chunk);
    return fragments.length > before;
  }

  /** Calls `take` with the next fragment's header, which is valid until that returns. False if none is whole. */
  next(take: (block: Block, at: number, length: number) => void): boolean {
    const { fragments } = this;
    const { block, start } = fragments;
    if (fragments.length < HEADER_BYTES) return false;
    const length = lengthOf(block.words, start);
    if (!isValidLength(length)) this.failure = LinkFailure.Malformed;
    if (!isValidLength(length) || fragments.length < HEADER_BYTES + length) return false;
    fragments.start += HEADER_BYTES + length;
    take(block, start, length);
    if (block.bytes.length === 0 && fragments.length > 0) throw viewWasDetached();
    fragments.trim();
    return true;
  }

  private decrypt(ciphers: StreamCiphers, chunk: Uint8Array): void {
    const { records, fragments } = this;
    records.append(chunk);
    while (records.length >= CipherSize.Header) {
      const length = plaintextBytesOf(records.block.words, records.start);
      if (length > 0 && records.length < length + CipherSize.Overhead) break;
      fragments.reserve(length);
      if (length === 0 || !ciphers.decrypt(0, records.block, records.start, fragments.block.bytes, fragments.end)) {
        this.failure = LinkFailure.BadRecord;
        break;
      }
      records.start += length + CipherSize.Overhead;
      fragments.end += length;
    }
    records.trim();
  }
}
