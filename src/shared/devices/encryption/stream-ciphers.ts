import { type LinkId, MAX_LINKS } from '../../link/link.js';
import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { CipherSize, CipherWord } from '../../wire/cipher-record.js';
import type { LinkSecrets } from '../device.js';
import { counterOf, LinkCiphers, type RecordViews } from './link-ciphers.js';

const enum Field {
  Sent,
  Received,
  /** Sequence numbers wrap on the wire, and counters never do. */
  MinCounter,
  Width,
}

/**
 * Encryption for a device that is reliable and keeps the order within each of its streams: tcp and verbs have one, and
 * sctp has several. Any record but the next of its stream fails the link.
 */
export class StreamCiphers {
  private readonly ciphers: LinkCiphers;
  private readonly streams: Table<Field>;

  constructor(
    layout: Layout,
    private readonly streamCount = 1,
    linkCount = MAX_LINKS,
  ) {
    this.ciphers = new LinkCiphers(layout, linkCount);
    this.streams = new Table(layout, linkCount * streamCount, Field.Width);
  }

  attach(link: LinkId, secrets: LinkSecrets | undefined): void {
    if (!secrets) return;
    this.ciphers.attach(link, secrets);
    for (let stream = 0; stream < this.streamCount; stream++) this.streams.clear(this.rowOf(link, stream));
  }

  detach(link: LinkId): void {
    this.ciphers.detach(link);
  }

  isEncrypted(link: LinkId): boolean {
    return this.ciphers.isEncrypted(link);
  }

  /** Writes the stream's next record at `at`. The plaintext may lie in the ciphertext's place. */
  encrypt(
    link: LinkId,
    record: RecordViews,
    at: number,
    source: Uint8Array,
    from: number,
    length: number,
    stream = 0,
  ): void {
    record.words[(at >> 2) + CipherWord.LengthAndStream] = length | (stream << 16);
    record.words[(at >> 2) + CipherWord.Sequence] = this.streams.add(this.rowOf(link, stream), Field.Sent, 1) - 1;
    this.ciphers.encrypt(link, record, at, source, from, length);
  }

  /** The stream's last record could not be sent. The next gets its sequence number, and a counter of its own. */
  retract(link: LinkId, stream: number): void {
    this.streams.add(this.rowOf(link, stream), Field.Sent, -1);
  }

  /** For a record that is all there, by `plaintextBytesOf`. False if the link must fail. */
  decrypt(link: LinkId, record: RecordViews, at: number, target: Uint8Array, to: number): boolean {
    const { streams } = this;
    const { words } = record;
    const stream = words[(at >> 2) + CipherWord.LengthAndStream] >>> 16;
    if (stream >= this.streamCount) return false;
    const row = this.rowOf(link, stream);
    const counter = counterOf(words, at);
    const isNext =
      words[(at >> 2) + CipherWord.Sequence] === (streams.get(row, Field.Received) | 0) &&
      counter >= streams.get(row, Field.MinCounter);
    if (!isNext || !this.ciphers.decrypt(link, record, at, target, to, plaintextBytesOf(words, at))) return false;
    streams.add(row, Field.Received, 1);
    streams.set(row, Field.MinCounter, counter + 1);
    return true;
  }

  private rowOf(link: LinkId, stream: number): number {
    return link * this.streamCount + stream;
  }
}

/** By the record's header. 0 if no record has that length. */
export function plaintextBytesOf(words: Int32Array, at: number): number {
  const length = words[(at >> 2) + CipherWord.LengthAndStream] & 0xffff;
  return length > CipherSize.MaxPlaintext || length & 7 ? 0 : length;
}
