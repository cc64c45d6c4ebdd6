/* InfiniBand's path record: 64 bytes, big-endian. A query is a record with a mask of the components that it sets. */
import { bytesOfGid, NO_GID, readGid } from './gid.js';

/** An InfiniBand path record. GIDs are in IPv6 notation. */
export interface PathRecord {
  /** The 64-bit id of the service that the path is for; 0 if none. */
  serviceId: bigint;
  /** The destination's GID; '::' if a route file does not give it. */
  dgid: string;
  /** The local port's GID. */
  sgid: string;
  /** The destination's LID; 0 on RoCE. */
  dlid: number;
  /** The local port's LID; 0 on RoCE. */
  slid: number;
  /** The 20-bit flow label of the global route header. */
  flowLabel: number;
  /** The hop limit of the global route header. */
  hopLimit: number;
  /** The traffic class of the global route header. */
  trafficClass: number;
  /** Whether the path also works from the destination back to the source. */
  reversible: boolean;
  /** The partition key. Its top bit means full membership. */
  pkey: number;
  /** The 12-bit QoS class. */
  qosClass: number;
  /** The service level, 0 to 15. */
  sl: number;
  /** The path's MTU, 256 to 4096; 0 if its code is unknown. */
  mtuBytes: number;
  /** The path's rate; 0 if its code is unknown. */
  rateGbps: number;
  /** The packet lifetime as an exponent: 4.096 µs times two to this power. */
  packetLifetime: number;
}

/** What a query asks of a value: exactly this, strictly above or below a bound, or the best available. */
export type Selector = number | { above: number } | { below: number } | 'best';
export type Scaled = 'mtuBytes' | 'rateGbps' | 'packetLifetime';
export type PathFields = Partial<Omit<PathRecord, Scaled> & Record<Scaled, Selector>>;

export const PATH_RECORD_BYTES = 64;

/** Each field's position in the big-endian word at `at`, and its bit in the component mask. */
export const INTEGERS = {
  dlid: { at: 40, shift: 16, bits: 16, component: 4 },
  slid: { at: 40, shift: 0, bits: 16, component: 5 },
  flowLabel: { at: 44, shift: 8, bits: 20, component: 8 },
  hopLimit: { at: 44, shift: 0, bits: 8, component: 9 },
  trafficClass: { at: 48, shift: 24, bits: 8, component: 10 },
  pkey: { at: 48, shift: 0, bits: 16, component: 13 },
  qosClass: { at: 52, shift: 20, bits: 12, component: 14 },
  sl: { at: 52, shift: 16, bits: 4, component: 15 },
};
const GIDS = { dgid: { at: 8, component: 2 }, sgid: { at: 24, component: 3 } };
const SERVICE_ID = { at: 0, components: 0b11 };
const REVERSIBLE = { at: 49, flag: 0x80, component: 11 };

/** A byte of a selector and a code. `values` says what each code stands for; `component` is the selector's bit. */
export const SCALES: Record<Scaled, { at: number; component: number; values: readonly (number | undefined)[] }> = {
  mtuBytes: { at: 54, component: 16, values: [undefined, 256, 512, 1024, 2048, 4096] },
  rateGbps: {
    at: 55,
    component: 18,
    // prettier-ignore
    values: [undefined, undefined, 2.5, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600, 800, 1200],
  },
  packetLifetime: { at: 56, component: 20, values: Array.from({ length: 64 }, (_, code) => code) },
};

const enum Relation {
  Above = 0x00,
  Below = 0x40,
  Exactly = 0x80,
  Best = 0xc0,
}
export const CODE_MASK = 0x3f;

export function entriesOf<Table extends object>(table: Table): [keyof Table, Table[keyof Table]][] {
  return Object.entries(table) as [keyof Table, Table[keyof Table]][];
}

/** In ascending order. */
export function valuesOf(name: Scaled): number[] {
  return SCALES[name].values.filter((value) => value !== undefined).sort((a, b) => a - b);
}

/** For fields that have been checked. */
export function encodePath(fields: PathFields): { bytes: Buffer; mask: number } {
  const bytes = Buffer.alloc(PATH_RECORD_BYTES);
  let mask = 0;
  for (const [name, { at, shift, component }] of entriesOf(INTEGERS)) {
    if (fields[name] === undefined) continue;
    bytes.writeInt32BE(bytes.readInt32BE(at) | (fields[name] << shift), at);
    mask |= 1 << component;
  }
  for (const [name, { at, component }] of entriesOf(GIDS)) {
    if (fields[name] === undefined) continue;
    bytesOfGid(fields[name]).copy(bytes, at);
    mask |= 1 << component;
  }
  for (const [name, { at, component }] of entriesOf(SCALES)) {
    const byte = fields[name] === undefined ? undefined : encodeSelector(name, fields[name]);
    if (byte === undefined) continue;
    bytes[at] = byte;
    mask |= (fields[name] === 'best' ? 0b01 : 0b11) << component;
  }
  if (fields.serviceId !== undefined) {
    bytes.writeBigUInt64BE(fields.serviceId, SERVICE_ID.at);
    mask |= SERVICE_ID.components;
  }
  if (fields.reversible) {
    bytes[REVERSIBLE.at] = REVERSIBLE.flag;
    mask |= 1 << REVERSIBLE.component;
  }
  return { bytes, mask };
}

/** An MTU or rate whose code is newer than this table reads as 0. */
export function decodeRecord(bytes: Buffer): PathRecord {
  const integer = (name: keyof typeof INTEGERS): number => {
    const { at, shift, bits } = INTEGERS[name];
    return (bytes.readUInt32BE(at) >>> shift) & ((1 << bits) - 1);
  };
  const scaled = (name: Scaled): number => SCALES[name].values[bytes[SCALES[name].at] & CODE_MASK] ?? 0;
  return {
    serviceId: bytes.readBigUInt64BE(SERVICE_ID.at),
    dgid: readGid(bytes, GIDS.dgid.at),
    sgid: readGid(bytes, GIDS.sgid.at),
    dlid: integer('dlid'),
    slid: integer('slid'),
    flowLabel: integer('flowLabel'),
    hopLimit: integer('hopLimit'),
    trafficClass: integer('trafficClass'),
    reversible: (bytes[REVERSIBLE.at] & REVERSIBLE.flag) !== 0,
    pkey: integer('pkey'),
    qosClass: integer('qosClass'),
    sl: integer('sl'),
    mtuBytes: scaled('mtuBytes'),
    rateGbps: scaled('rateGbps'),
    packetLifetime: scaled('packetLifetime'),
  };
}

/** For a record without a mask, in which a field of zeros is not set. */
export function decodeQuery(bytes: Buffer): PathFields {
  const record = decodeRecord(bytes);
  const fields: PathFields = Object.fromEntries(entriesOf(record).filter(([, value]) => value && value !== NO_GID));
  for (const [name, { at }] of entriesOf(SCALES)) {
    const relation: Relation = bytes[at] & ~CODE_MASK;
    if (relation === Relation.Best) fields[name] = 'best';
    else if (relation === Relation.Exactly || record[name] === 0) continue;
    else fields[name] = relation === Relation.Above ? { above: record[name] } : { below: record[name] };
  }
  return fields;
}

/** A bound between two values becomes the one that excludes the same. Undefined if it excludes none. */
function encodeSelector(name: Scaled, selector: Selector): number | undefined {
  const encode = (relation: Relation, value: number | undefined): number | undefined => {
    const code = value === undefined ? -1 : SCALES[name].values.indexOf(value);
    return code < 0 ? undefined : relation | code;
  };
  if (selector === 'best') return Relation.Best;
  if (typeof selector === 'number') return encode(Relation.Exactly, selector);
  if ('above' in selector)
    return encode(
      Relation.Above,
      valuesOf(name).findLast((value) => value <= selector.above),
    );
  return encode(
    Relation.Below,
    valuesOf(name).find((value) => value >= selector.below),
  );
}
