import type { LinkId } from '../../link/link.js';
import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';
import { addon } from '../../native/addon.js';
import { CipherSize, CipherWord, deriveKeyAndIv, FIRST_SETUP_COUNTER } from '../../wire/cipher-record.js';
import { readU53, writeU53 } from '../../wire/fragment.js';
import type { LinkSecrets } from '../device.js';

/** Memory that holds cipher records. */
export interface RecordViews {
  readonly bytes: Uint8Array;
  readonly words: Int32Array;
}

/** A direction's row in `keys`: its secret, and then the key and IV of its latest epoch. */
const ROW_BYTES = 64;
const NO_EPOCH = -1;

const enum Direction {
  Send,
  Receive,
}

const enum Field {
  /** By `Direction`. */
  Epoch,
  /** 0 for a link that is not encrypted. */
  RecordsPerKey = Epoch + 2,
  NextCounter,
  Width,
}

/**
 * Each link's keys, and the counter that makes its nonces. They are in the shard's memory and used under its lock, so
 * the threads that take turns to drive it count on from each other. A counter is spent before it is used, and nothing is
 * ever encrypted again: no nonce is used twice.
 */
export class LinkCiphers {
  private readonly keys: Uint8Array;
  private readonly links: Table<Field>;

  constructor(layout: Layout, capacity: number) {
    const { buffer, byteOffset, byteLength } = layout.words((2 * capacity * ROW_BYTES) / 4);
    this.keys = new Uint8Array(buffer, byteOffset, byteLength);
    this.links = new Table(layout, capacity, Field.Width);
  }

  /** Without secrets the link is not encrypted. */
  attach(link: LinkId, secrets: LinkSecrets | undefined, firstCounter = 0): void {
    if (!secrets) return;
    const { keys, links } = this;
    keys.set(secrets.send, rowOf(link, Direction.Send));
    keys.set(secrets.receive, rowOf(link, Direction.Receive));
    links.set(link, Field.Epoch + Direction.Send, NO_EPOCH);
    links.set(link, Field.Epoch + Direction.Receive, NO_EPOCH);
    links.set(link, Field.RecordsPerKey, secrets.recordsPerKey);
    links.set(link, Field.NextCounter, firstCounter);
  }

  detach(link: LinkId): void {
    if (!this.isEncrypted(link)) return;
    this.keys.fill(0, rowOf(link, Direction.Send), rowOf(link + 1, Direction.Send));
    this.links.clear(link);
  }

  isEncrypted(link: LinkId): boolean {
    return this.links.get(link, Field.RecordsPerKey) > 0;
  }

  /** Completes the record at `at`, whose header has its first 8 bytes. The plaintext may lie in the ciphertext's place. */
  encrypt(link: LinkId, record: RecordViews, at: number, source: Uint8Array, from: number, length: number): void {
    const counter = this.links.add(link, Field.NextCounter, 1) - 1;
    const epoch = this.epochOf(link, counter);
    if (epoch !== this.links.get(link, Field.Epoch + Direction.Send))
      this.install(link, Direction.Send, epoch, this.derive(link, Direction.Send, epoch));
    writeU53(record.words, (at >> 2) + CipherWord.Counter, counter);
    addon.encrypt(this.keys, keyOf(link, Direction.Send), counter, record.bytes, at, source, from, length);
  }

  /** False if the record is not the peer's. Only one that is changes the key in use, and only to a later one. */
  decrypt(link: LinkId, record: RecordViews, at: number, target: Uint8Array, to: number, length: number): boolean {
    const counter = counterOf(record.words, at);
    if (counter > Number.MAX_SAFE_INTEGER) return false;
    const epoch = this.epochOf(link, counter);
    const latestEpoch = this.links.get(link, Field.Epoch + Direction.Receive);
    if (epoch === latestEpoch)
      return addon.decrypt(this.keys, keyOf(link, Direction.Receive), counter, record.bytes, at, target, to, length);
    const key = this.derive(link, Direction.Receive, epoch);
    const isAuthentic = addon.decrypt(key, 0, counter, record.bytes, at, target, to, length);
    if (isAuthentic && epoch > latestEpoch && counter < FIRST_SETUP_COUNTER)
      this.install(link, Direction.Receive, epoch, key);
    return isAuthentic;
  }

  private epochOf(link: LinkId, counter: number): number {
    const recordsPerKey = this.links.get(link, Field.RecordsPerKey);
    // A detached link's secrets are zeros.
    if (recordsPerKey === 0) throw new Error(`Link ${link} has no keys.`);
    return Math.floor(counter / recordsPerKey);
  }

  private derive(link: LinkId, direction: Direction, epoch: number): Uint8Array {
    return deriveKeyAndIv(this.keys.subarray(rowOf(link, direction), keyOf(link, direction)), epoch);
  }

  private install(link: LinkId, direction: Direction, epoch: number, key: Uint8Array): void {
    this.keys.set(key, keyOf(link, direction));
    this.links.set(link, Field.Epoch + direction, epoch);
  }
}

export function counterOf(words: Int32Array, at: number): number {
  return readU53(words, (at >> 2) + CipherWord.Counter);
}

function rowOf(link: LinkId, direction: Direction): number {
  return (2 * link + direction) * ROW_BYTES;
}

function keyOf(link: LinkId, direction: Direction): number {
  return rowOf(link, direction) + CipherSize.Secret;
}
