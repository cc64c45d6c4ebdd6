import { NO_GID } from '../../shared/wire/gid.js';
import type { PathRecord } from '../../shared/wire/path-record.js';
import type { Destination } from './source.js';

const MAX_RECORDS = 65_536;
const EVICTION_BATCH = 1024;

/** Cached path records, by their queries' keys. The oldest are evicted first. */
export class RecordStore {
  private readonly entries = new Map<string, { readonly record: PathRecord; readonly expiresMs: number }>();

  constructor(private readonly ttlMs: number) {}

  get size(): number {
    return this.entries.size;
  }

  get(key: string, nowMs: number): PathRecord | undefined {
    const entry = this.entries.get(key);
    if (!entry || nowMs < entry.expiresMs) return entry?.record;
    this.entries.delete(key);
    return undefined;
  }

  set(key: string, record: PathRecord, nowMs: number): void {
    this.entries.delete(key);
    // V8 stores a small integer inline, with no heap number.
    this.entries.set(key, { record, expiresMs: Math.floor(nowMs + this.ttlMs) });
    if (this.entries.size <= MAX_RECORDS) return;
    // Evicts many at once, since finding the oldest iterates over all that were deleted before.
    for (const oldest of this.entries.keys()) {
      if (this.entries.size === MAX_RECORDS - EVICTION_BATCH) break;
      this.entries.delete(oldest);
    }
  }

  drop(destination: Destination | undefined): void {
    if (!destination) return this.entries.clear();
    // The GID leads to the port's other LIDs.
    const gids = new Set([destination.dgid]);
    for (const { record } of this.entries.values()) {
      if (record.dlid === destination.dlid && record.dgid !== NO_GID) gids.add(record.dgid);
    }
    for (const [key, { record }] of this.entries) {
      if (record.dlid === destination.dlid || gids.has(record.dgid)) this.entries.delete(key);
    }
  }
}
