import type { Deadline } from '../../shared/base/deadline.js';
import type { PathRecord, Selector } from '../../shared/wire/path-record.js';

export type { PathRecord, Selector };

/** `createEngine` reads the files, and rejects if a line cannot be read. */
export interface PathOptions {
  /** Routes that need no query, in ibacm's format `opensm_full_v1`. */
  routeFile?: string;
  /** A name or IP address, and its GID, on each line. */
  hostsFile?: string;
  /** How long a record stays in the cache. Default 600,000. */
  ttlMs?: number;
}

/** Names its destination by `dlid`, `dgid` or `address` (a host name or IP). Only the fields given are matched. */
export interface PathQuery extends Partial<Omit<PathRecord, 'mtuBytes' | 'rateGbps' | 'packetLifetime'>> {
  address?: string;
  mtuBytes?: Selector;
  rateGbps?: Selector;
  packetLifetime?: Selector;
}

/** The records that it gives are frozen. */
export interface PathCache {
  /** From the cache, else by one query that concurrent callers share. `fresh` always asks the fabric. */
  resolve(query: PathQuery, options?: Deadline & { fresh?: boolean }): Promise<PathRecord>;
  /** Never waits: on a miss it starts the lookup and returns undefined. */
  peek(query: PathQuery): PathRecord | undefined;
  /** Forgets the paths to the destination with that LID or GID, or without one, all paths. */
  invalidate(destination?: Pick<PathQuery, 'dlid' | 'dgid'>): void;
  stats(): PathStats;
}

export interface PathStats {
  /** Calls of `resolve` and `peek`; those that found no path or missed; and those that failed otherwise. */
  resolves: number;
  noData: number;
  errors: number;
  /** Names and IP addresses that the hosts file lacked, and those that it had. */
  addressQueries: number;
  addressCacheHits: number;
  /** Queries to the subnet administrator, however many tries each took, and paths that needed none. */
  routeQueries: number;
  routeCacheHits: number;
  /** The records in the cache now. */
  entries: number;
}
