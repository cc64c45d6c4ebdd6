import { inspect } from 'node:util';
import { checkInteger, checkObject, isObject } from '../../shared/base/checks.js';
import { invalidArgument, ShardwireError, unknownKey } from '../../shared/base/errors.js';
import { NO_GID, parseGid } from '../../shared/wire/gid.js';
import {
  entriesOf,
  INTEGERS,
  type PathFields,
  type PathRecord,
  type Scaled,
  SCALES,
  type Selector,
  valuesOf,
} from '../../shared/wire/path-record.js';
import type { PathQuery } from './api.js';

export const LAST_UNICAST_LID = 0xbfff;
const MAX_ADDRESS_LENGTH = 255;
/** The rest of a partition key says whether its holder is a full member. */
export const PARTITION_MASK = 0x7fff;

/** Returns the value in canonical form, or undefined if it sets nothing. */
type Check = (name: string, value: unknown) => unknown;

/** RoCE has no LIDs, and its records say 0. */
const checkLid: Check = (name, value) => checkInteger(name, value, 0, LAST_UNICAST_LID) || undefined;

const checkGid: Check = (name, value) => {
  const gid = typeof value === 'string' ? parseGid(value) : undefined;
  if (gid === undefined) throw invalidArgument(name, "a GID, such as 'fe80::10:3'", value);
  return gid === NO_GID ? undefined : gid;
};

const checkSelector: Check = (name, value) => {
  if (value === 'best' || (typeof value === 'number' && SCALES[name as Scaled].values.includes(value))) return value;
  const bounds = isObject(value) ? Object.entries(value) : [];
  if (bounds.length === 1 && /^(above|below)$/.test(bounds[0][0]) && Number.isFinite(bounds[0][1])) {
    return Object.fromEntries(bounds);
  }
  const exact = name === 'packetLifetime' ? 'an integer from 0 to 63' : `one of ${valuesOf(name as Scaled).join(', ')}`;
  throw invalidArgument(name, `${exact}; { above: n }; { below: n }; or 'best'`, value);
};

const CHECKS = new Map<string, Check>([
  ...entriesOf(INTEGERS).map(([name, { bits }]): [string, Check] => [
    name,
    (_, value) => checkInteger(name, value, 0, 2 ** bits - 1),
  ]),
  ...Object.keys(SCALES).map((name): [string, Check] => [name, checkSelector]),
  ['dlid', checkLid],
  ['slid', checkLid],
  ['dgid', checkGid],
  ['sgid', checkGid],
  [
    'address',
    (name, value) => {
      if (typeof value === 'string' && value.length > 0 && value.length <= MAX_ADDRESS_LENGTH) return value;
      throw invalidArgument(name, 'a host name or IP address', value);
    },
  ],
  [
    'serviceId',
    (name, value) => {
      if (typeof value === 'bigint' && BigInt.asUintN(64, value) === value) return value;
      throw invalidArgument(name, 'a bigint of 64 bits', value);
    },
  ],
  // To a subnet administrator, false means either.
  [
    'reversible',
    (name, value) => {
      if (typeof value === 'boolean') return value || undefined;
      throw invalidArgument(name, 'a boolean', value);
    },
  ],
]);

export class NoDestination extends ShardwireError {
  constructor() {
    super('ERR_INVALID_ARGUMENT', 'The query names no destination. Give it a "dlid", a "dgid" or an "address".');
  }
}

/** A copy, with only the fields that are set. */
export function checkQuery(given: PathQuery): PathQuery {
  checkObject('query', given);
  const query: Record<string, unknown> = {};
  for (const name in given) {
    const check = CHECKS.get(name);
    if (!check) throw unknownKey('query', name, [...CHECKS.keys()]);
    const value = given[name as keyof PathQuery];
    const checked = value === undefined ? undefined : check(name, value);
    if (checked !== undefined) query[name] = checked;
  }
  if (query.dlid === undefined && query.dgid === undefined && query.address === undefined) throw new NoDestination();
  return query;
}

/** The cache key, equal for equivalent queries. `join` gives a flat string, which a large map compares faster. */
export function keyOf(portName: string, query: PathFields): string {
  const { dlid, dgid, slid, sgid, pkey, sl, serviceId, flowLabel, hopLimit, trafficClass, qosClass, reversible } =
    query;
  const selectors = [query.mtuBytes, query.rateGbps, query.packetLifetime].map((selector) =>
    typeof selector === 'object' ? JSON.stringify(selector) : selector,
  );
  return [
    portName,
    dlid,
    dgid,
    slid,
    sgid,
    pkey,
    sl,
    serviceId,
    flowLabel,
    hopLimit,
    trafficClass,
    qosClass,
    reversible,
    ...selectors,
  ].join();
}

export function describe(query: PathQuery): string {
  return inspect(query, { breakLength: Infinity, compact: 3 });
}

export function satisfies(value: number, selector: Selector = 'best'): boolean {
  if (typeof selector !== 'object') return selector === 'best' || value === selector;
  return 'above' in selector ? value > selector.above : value < selector.below;
}

export function matches(record: PathRecord, query: PathFields): boolean {
  return entriesOf(record).every(([name, value]) => {
    if (query[name] === undefined) return true;
    if (name === 'pkey') return ((record.pkey ^ (query.pkey ?? 0)) & PARTITION_MASK) === 0;
    return name in SCALES ? satisfies(value as number, query[name] as Selector) : value === query[name];
  });
}
