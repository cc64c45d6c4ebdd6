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
  private readonly table: LineTable<Field>;
  private readonly views = new Map<number, RegionViews>();

  constructor(layout: Layout) {
    this.table = new LineTable(layout, MAX_EXPOSURES);
  }

  /** For the engine thread. `key` names a free slot. */
  open(key: Int32Array, link: LinkId, grant: RegionGrant): void {
    const { table } = this;
    const [slot] = key;
    table.words.set(key, table.indexOf(slot, Field.Key));
    table.set(slot, Field.Link, link);
    table.set(slot, Field.Writable, Number(grant.writable));
    table.set(slot, Field.ByteLength, grant.byteLength);
    table.set(slot, Field.File, grant.file);
    table.set(slot, Field.Mapping, grant.mapping);
    table.set(slot, Field.GuardIndex, grant.guardIndex);
    table.set(slot, Field.GuardGeneration, grant.guardGeneration);
    Atomics.store(table.words, table.indexOf(slot, Field.Open), 1);
  }

  /** For the engine thread. No new operation gets through. */
  deny(slot: number): void {
    Atomics.store(this.table.words, this.table.indexOf(slot, Field.Open), 0);
  }

  /** Each thread calls it for a dropped exposure, before the slot is used again. */
  forget(slot: number): void {
    this.views.delete(slot);
  }

  // The rest is called under the shard's lock.

  /** Makes the slot free, unless a transfer is under way and may finish. */
  tryDrop(slot: number, unlessBusy: boolean): boolean {
    const { table } = this;
    if (unlessBusy && table.get(slot, Field.Transfers) > 0) return false;
    table.set(slot, Field.Transfers, 0);
    table.set(slot, Field.Generation, table.get(slot, Field.Generation) + 1);
    this.forget(slot);
    return true;
  }

  /** The slot that the key at `index` opens for this link. */
  find(link: LinkId, words: Int32Array, index: number): number {
    const { table } = this;
    const slot = words[index];
    if (slot < 0 || slot >= MAX_EXPOSURES) return NO_EXPOSURE;
    if (Atomics.load(table.words, table.indexOf(slot, Field.Open)) === 0) return NO_EXPOSURE;
    let difference = table.get(slot, Field.Link) ^ link;
    for (let word = 0; word < KEY_WORDS; word++) difference |= table.get(slot, Field.Key + word) ^ words[index + word];
    return difference === 0 ? slot : NO_EXPOSURE;
  }

  generationOf(slot: number): number {
    return this.table.get(slot, Field.Generation);
  }

  byteLengthOf(slot: number): number {
    return this.table.get(slot, Field.ByteLength) >>> 0;
  }

  isWritable(slot: number): boolean {
    return this.table.get(slot, Field.Writable) === 1;
  }

  countTransfer(slot: number, change: 1 | -1): void {
    this.table.set(slot, Field.Transfers, this.table.get(slot, Field.Transfers) + change);
  }

  grantOf(slot: number): RegionGrant {
    const { table } = this;
    return {
      file: table.get(slot, Field.File),
      mapping: table.get(slot, Field.Mapping),
      byteLength: this.byteLengthOf(slot),
      writable: this.isWritable(slot),
      guardIndex: table.get(slot, Field.GuardIndex),
      guardGeneration: table.get(slot, Field.GuardGeneration),
    };
  }

  viewsOf(slot: number): RegionViews {
    let views = this.views.get(slot);
    if (!views) {
      const buffer = addon.view(this.table.get(slot, Field.Mapping), this.byteLengthOf(slot));
      views = {
        bytes: new Uint8Array(buffer),
        quads: new BigUint64Array(buffer, 0, Math.floor(buffer.byteLength / 8)),
      };
      this.views.set(slot, views);
    }
    return views;
  }
}
