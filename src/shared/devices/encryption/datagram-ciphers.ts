import { Drop, type Drops } from '../../link/drops.js';
import { type LinkId, MAX_LINKS } from '../../link/link.js';
import { BATCH_BYTES, MAX_TRAIN_SEGMENTS, MAX_TRAINS, Train, type Trains } from '../../link/reliable/batch.js';
import { Block } from '../../memory/block.js';
import type { Layout } from '../../memory/layout.js';
import { CipherSize, FIRST_SETUP_COUNTER } from '../../wire/cipher-record.js';
import type { LinkSecrets } from '../device.js';
import {
  DATAGRAM_OVERHEAD_BYTES,
  decryptSegment,
  encryptSegment,
  isDatagramLength,
  toDatagram,
} from './datagram-record.js';
import { counterOf, LinkCiphers } from './link-ciphers.js';
import { ReplayWindows } from './replay-windows.js';

/** RFC 9147, section 4.5.3. After so many a link takes nothing more, and times out. */
const MAX_FORGERIES = 2 ** 36;

/**
 * Encryption for udp and verbs-ud, below the reliability layer: acknowledgements are encrypted too, and a segment that is
 * sent again gets a new counter. A datagram that is not the peer's, or has come before, is dropped and counted.
 */
export class DatagramCiphers {
  private readonly ciphers: LinkCiphers;
  private readonly windows: ReplayWindows;
  private readonly forgeries: Float64Array;
  /** The highest counter from the peer's engine thread. */
  private readonly setupCounters: Float64Array;
  private readonly outbound = {
    block: new Block(new ArrayBuffer(BATCH_BYTES + MAX_TRAINS * MAX_TRAIN_SEGMENTS * DATAGRAM_OVERHEAD_BYTES)),
    trains: new Int32Array(MAX_TRAINS * Train.Words),
    trainCount: 0,
  };

  constructor(
    layout: Layout,
    private readonly drops: Drops,
  ) {
    this.ciphers = new LinkCiphers(layout, MAX_LINKS);
    this.windows = new ReplayWindows(layout);
    this.forgeries = layout.doubles(MAX_LINKS);
    this.setupCounters = layout.doubles(MAX_LINKS);
  }

  attach(link: LinkId, secrets: LinkSecrets | undefined): void {
    if (!secrets) return;
    this.ciphers.attach(link, secrets);
    this.windows.reset(link);
    this.forgeries[link] = this.setupCounters[link] = 0;
  }

  detach(link: LinkId): void {
    this.ciphers.detach(link);
  }

  isEncrypted(link: LinkId): boolean {
    return this.ciphers.isEncrypted(link);
  }

  overheadBytes(link: LinkId): number {
    return this.isEncrypted(link) ? DATAGRAM_OVERHEAD_BYTES : 0;
  }

  /** The largest segment that makes a datagram of at most that size. */
  segmentBytesFor(link: LinkId, datagramBytes: number): number {
    if (!this.isEncrypted(link)) return datagramBytes;
    return Math.max(Math.min(datagramBytes, CipherSize.MaxRecord) - DATAGRAM_OVERHEAD_BYTES, 0);
  }

  /** The batch as it goes on the wire. Valid until the next call. */
  protect(link: LinkId, batch: Trains): Trains {
    if (!this.isEncrypted(link)) return batch;
    const { outbound } = this;
    let at = 0;
    for (let index = 0; index < batch.trainCount * Train.Words; index += Train.Words) {
      const start = batch.trains[index + Train.Offset];
      const end = start + batch.trains[index + Train.Bytes];
      const segmentBytes = batch.trains[index + Train.SegmentBytes];
      outbound.trains[index + Train.Offset] = at;
      for (let from = start; from < end; from += segmentBytes) {
        const length = Math.min(segmentBytes, end - from);
        encryptSegment(this.ciphers, link, outbound.block, at, batch.block, from, length);
        at += length + DATAGRAM_OVERHEAD_BYTES;
      }
      outbound.trains[index + Train.Bytes] = at - outbound.trains[index + Train.Offset];
      outbound.trains[index + Train.SegmentBytes] = segmentBytes + DATAGRAM_OVERHEAD_BYTES;
    }
    outbound.trainCount = batch.trainCount;
    return outbound;
  }

  /** One segment, which has a buffer to itself, as it goes on the wire. */
  protectOne(link: LinkId, segment: Uint8Array): Uint8Array {
    return this.isEncrypted(link) ? toDatagram(this.ciphers, link, segment) : segment;
  }

  /**
   * For datagrams that, but for the last, have `datagramBytes` each. Puts the segments of those that it accepts one after
   * the other from `to` on, and returns where they end.
   */
  decryptTrain(link: LinkId, block: Block, at: number, end: number, datagramBytes: number, to: number): number {
    for (; at < end; at += datagramBytes) {
      const byteCount = Math.min(datagramBytes, end - at);
      const refusal = this.take(link, block, at, byteCount, to);
      if (refusal === undefined) to += byteCount - DATAGRAM_OVERHEAD_BYTES;
      else this.drops.count(refusal);
    }
    return to;
  }

  private take(link: LinkId, block: Block, at: number, byteCount: number, to: number): Drop | undefined {
    if (at & 7 || !isDatagramLength(byteCount)) return Drop.Malformed;
    const counter = counterOf(block.words, at);
    if (this.forgeries[link] >= MAX_FORGERIES || !decryptSegment(this.ciphers, link, block, at, byteCount, to)) {
      this.forgeries[link]++;
      return Drop.BadTag;
    }
    if (counter < FIRST_SETUP_COUNTER) return this.windows.tryAdd(link, counter) ? undefined : Drop.Replayed;
    // A Syn, SynAck or Challenge is sent until it is answered, so one that was overtaken needs no window.
    if (counter <= this.setupCounters[link]) return Drop.Replayed;
    this.setupCounters[link] = counter;
    return undefined;
  }
}
