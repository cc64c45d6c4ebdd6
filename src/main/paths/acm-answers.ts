import { isIP } from 'node:net';
import { asShardwireError } from '../../shared/base/errors.js';
import {
  type AcmEntry,
  AcmOperation,
  AcmStatus,
  addressOf,
  encodeCounters,
  encodeEntries,
  encodeReply,
  endpointOf,
  EntryFlag,
  EntryType,
  operationOf,
  readEntries,
  sourceEntry,
} from '../../shared/wire/acm.js';
import { gidOfIp, isIpv4Gid } from '../../shared/wire/gid.js';
import { decodeQuery, encodePath } from '../../shared/wire/path-record.js';
import type { PathQuery } from './api.js';
import type { Paths } from './cache.js';
import { UnknownSource } from './local-port.js';
import { NoDestination } from './query.js';

const STATUS_BY_CODE: Record<string, AcmStatus | undefined> = {
  ERR_INVALID_ARGUMENT: AcmStatus.Invalid,
  ERR_NO_PATH: AcmStatus.NoData,
  ERR_NO_RESOURCES: AcmStatus.NoMemory,
  ERR_TIMEOUT: AcmStatus.TimedOut,
};

/** The reply to a whole request of ibacm's protocol. Never rejects. */
export async function answer(paths: Paths, request: Buffer): Promise<Buffer> {
  try {
    const operation = operationOf(request);
    if (operation === AcmOperation.Counters) return count(paths, request);
    const result = operation === AcmOperation.Resolve ? await resolve(paths, readEntries(request)) : AcmStatus.Invalid;
    return Array.isArray(result) ? encodeEntries(request, result) : encodeReply(request, result);
  } catch (error) {
    return encodeReply(request, statusOf(error));
  }
}

/** Only the combined counters exist, none per endpoint. */
function count(paths: Paths, request: Buffer): Buffer {
  if (endpointOf(request) !== 0) return encodeReply(request, AcmStatus.BadSource);
  const { errors, resolves, noData, addressQueries, addressCacheHits, routeQueries, routeCacheHits } = paths.stats();
  return encodeCounters(request, [
    errors,
    resolves,
    noData,
    addressQueries,
    addressCacheHits,
    routeQueries,
    routeCacheHits,
  ]);
}

async function resolve(paths: Paths, entries: readonly AcmEntry[]): Promise<AcmEntry[] | AcmStatus> {
  const path = entries.find(({ type }) => type === EntryType.Path);
  const [source, destination] = [EntryFlag.Source, EntryFlag.Destination].map((flag) =>
    entries.find(({ type, flags }) => type !== EntryType.Path && flags & flag),
  );
  const query: PathQuery = path ? decodeQuery(path.info) : {};
  if (destination) {
    query.address = addressOf(destination);
    if (query.address === undefined) return AcmStatus.BadDestinationType;
  }
  if (source) {
    const address = addressOf(source);
    if (address === undefined) return AcmStatus.BadSourceType;
    query.sgid = paths.hosts.gidOf(address) ?? gidOfIp(address);
    if (query.sgid === undefined) return AcmStatus.BadSource;
  }

  const flags = entries.reduce((all, entry) => all | entry.flags, 0);
  const fresh = (flags & EntryFlag.QuerySa) !== 0;
  const record = flags & EntryFlag.NoDelay && !fresh ? paths.peek(query) : await paths.resolve(query, { fresh });
  if (!record) return AcmStatus.NoData;
  const found = { flags: EntryFlag.UsablePath, type: EntryType.Path, info: encodePath(record).bytes };
  // librdmacm crashes if it has asked by address and is not told its own.
  return query.address && !source ? [found, sourceEntry(ownAddress(paths, record.sgid, query.address))] : [found];
}

/** Of the same kind as `like`, if the hosts file has one. */
function ownAddress({ hosts }: Paths, gid: string, like: string): string {
  const listed = hosts.addressesOf(gid).find((address) => isIP(address) === isIP(like));
  return listed ?? (isIpv4Gid(gid) ? gid.slice(gid.lastIndexOf(':') + 1) : gid);
}

function statusOf(error: unknown): AcmStatus {
  if (error instanceof UnknownSource) return AcmStatus.BadSource;
  if (error instanceof NoDestination) return AcmStatus.BadDestination;
  return STATUS_BY_CODE[asShardwireError(error).code] ?? AcmStatus.NotConnected;
}
