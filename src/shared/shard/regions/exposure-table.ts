import type { RegionGrant } from '../../devices/device.js';
import type { LinkId } from '../../link/link.js';
import type { Layout } from '../../memory/layout.js';
import { LineTable } from '../../memory/line-table.js';
import { addon } from '../../native/addon.js';
import { KEY_WORDS } from '../../wire/one-sided.js';

/** On one shard. */
export const MAX_EXPOSURES = 65_536;
export const NO_EXPOSURE = -1;

const enum Field {
  Key = 0,
  /** The engine thread sets it last and clears it first, atomically. The rest it writes only while the slot is free. */
  Open = KEY_WORDS,
  /** Tells this exposure from the slot's earlier and later ones. */
  Generation,
  Link,
  Writable,
  ByteLength,
  File,
  Mapping,
  GuardIndex,
  GuardGeneration,
  /** Puts and gets that have begun and not ended. Under the shard's lock. */
  Transfers,
}

export interface RegionViews {
  readonly bytes: Uint8Array;
  readonly quads: BigUint64Array;
}

/** The regions that a shard's peers may use, by the slot that their keys name. */
export class ExposureTable {
  private readonly records: LineTable<Field>;
  private readonly views = new Map<number, RegionViews>();

  constructor(layout: Layout) {
    this.records = new LineTable(layout, MAX_EXPOSURES);
  }

  /** For the engine thread. `key` names a free slot. */
  open(key: Int32Array, link: LinkId, grant: RegionGrant): void {
    const { records } = this;
    const [slot] = key;
    records.words.set(key, records.indexOf(slot, Field.Key));
    records.set(slot, Field.Link, link);
    records.set(slot, Field.Writable, Number(grant.writable));
    records.set(slot, Field.ByteLength, grant.byteLength);
    records.set(slot, Field.File, grant.file);
    records.set(slot, Field.Mapping, grant.mapping);
    records.set(slot, Field.GuardIndex, grant.guardIndex);
    records.set(slot, Field.GuardGeneration, grant.guardGeneration);
    Atomics.store(records.words, records.indexOf(slot, Field.Open), 1);
  }

  /** For the engine thread. No new operation gets through. */
  deny(slot: number): void {
    Atomics.store(this.records.words, this.records.indexOf(slot, Field.Open), 0);
  }

  /** Each thread calls it for a dropped exposure, before the slot is used again. */
  forget(slot: number): void {
    this.views.delete(slot);
  }

  // The rest is called under the shard's lock.

  /** Makes the slot free, unless a transfer is under way and may finish. */
  tryDrop(slot: number, patient: boolean): boolean {
    const { records } = this;
    if (patient && records.get(slot, Field.Transfers) > 0) return false;
    records.set(slot, Field.Transfers, 0);
    records.set(slot, Field.Generation, records.get(slot, Field.Generation) + 1);
    this.forget(slot);
    return true;
  }

  /** The slot that the key at `index` opens for this link. */
  find(link: LinkId, words: Int32Array, index: number): number {
    const { records } = this;
    const slot = words[index];
    if (slot < 0 || slot >= MAX_EXPOSURES) return NO_EXPOSURE;
    if (Atomics.load(records.words, records.indexOf(slot, Field.Open)) === 0) return NO_EXPOSURE;
    let difference = records.get(slot, Field.Link) ^ link;
    for (let word = 0; word < KEY_WORDS; word++)
      difference |= records.get(slot, Field.Key + word) ^ words[index + word];
    return difference === 0 ? slot : NO_EXPOSURE;
  }

  generationOf(slot: number): number {
    return this.records.get(slot, Field.Generation);
  }

  byteLengthOf(slot: number): number {
    return this.records.get(slot, Field.ByteLength) >>> 0;
  }

  isWritable(slot: number): boolean {
    return this.records.get(slot, Field.Writable) === 1;
  }

  countTransfer(slot: number, change: 1 | -1): void {
    this.records.set(slot, Field.Transfers, this.records.get(slot, Field.Transfers) + change);
  }

  grantOf(slot: number): RegionGrant {
    const { records } = this;
    return {
      file: records.get(slot, Field.File),
      mapping: records.get(slot, Field.Mapping),
      byteLength: this.byteLengthOf(slot),
      writable: this.isWritable(slot),
      guardIndex: records.get(slot, Field.GuardIndex),
      guardGeneration: records.get(slot, Field.GuardGeneration),
    };
  }

  viewsOf(slot: number): RegionViews {
    let views = this.views.get(slot);
    if (!views) {
      const buffer = addon.view(this.records.get(slot, Field.Mapping), this.byteLengthOf(slot));
      views = {
        bytes: new Uint8Array(buffer),
        quads: new BigUint64Array(buffer, 0, Math.floor(buffer.byteLength / 8)),
      };
      this.views.set(slot, views);
    }
    return views;
  }
}
