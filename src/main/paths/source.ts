import type { PathFields, PathRecord } from '../../shared/wire/path-record.js';
import type { LocalPort } from './local-port.js';

/** A source of path records. The cache asks its sources in order. */
export interface PathSource {
  /** A promise stands for a query to the fabric. Undefined leaves it to the next source. */
  find(port: LocalPort, query: PathFields, fresh: boolean): PathRecord | Promise<PathRecord> | undefined;
  /** Invalidates what it has returned for this destination, or without one for all. */
  invalidate?(destination: Destination | undefined): void;
  close?(): Promise<void>;
}

export type Destination = Pick<PathFields, 'dlid' | 'dgid'>;

/** Defaults for the sources that build records themselves. */
export const PLAIN_RECORD: PathRecord = {
  serviceId: 0n,
  dgid: '::',
  sgid: '::',
  dlid: 0,
  slid: 0,
  flowLabel: 0,
  hopLimit: 0,
  trafficClass: 0,
  reversible: true,
  pkey: 0xffff,
  qosClass: 0,
  sl: 0,
  mtuBytes: 0,
  rateGbps: 0,
  packetLifetime: 0,
};
