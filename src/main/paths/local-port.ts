import { ShardwireError } from '../../shared/base/errors.js';
import type { UmadPort } from '../../shared/native/umad.js';
import { bytesOfGid, GID_BYTES, isIpv4Gid } from '../../shared/wire/gid.js';
import type { PathFields } from '../../shared/wire/path-record.js';
import { describe, PARTITION_MASK } from './query.js';

/** A local adapter port, the source of a path. A RoCE port counts once for each of its GIDs. */
export type LocalPort = {
  readonly name: string;
  readonly isActive: boolean;
  readonly gid: string;
  readonly lid: number;
  readonly lmc: number;
  readonly pkeys: readonly number[];
} & (
  | { readonly kind: 'infiniband'; readonly umad: UmadPort }
  | { readonly kind: 'roce'; readonly mtuBytes: number; readonly rateGbps: number }
  /** On a host without InfiniBand, a section of the route file. */
  | { readonly kind: 'listed' }
);

export class UnknownSource extends ShardwireError {
  constructor(problem: string) {
    super('ERR_NO_PATH', `Unknown source: ${problem}.`);
  }
}

export function baseLid(lid: number, lmc: number): number {
  return lid & (0xffff - ((1 << lmc) - 1));
}

/** Of several that fit the query, the one whose GID is nearest the destination's. */
export function choosePort(ports: readonly LocalPort[], query: PathFields): LocalPort {
  const fitting = ports.filter((port) => fits(port, query));
  if (fitting.length === 1) return fitting[0];
  if (fitting.length === 0) {
    const shown = ports
      .slice(0, 8)
      .map(({ name, gid, lid, isActive }) => `${name} (${isActive ? `LID ${lid}, GID ${gid}` : 'not active'})`);
    throw new UnknownSource(
      `no active local port fits ${describe(query)}. There are ${shown.join(', ')}${ports.length > 8 ? ' and more' : ''}`,
    );
  }
  const { dgid } = query;
  const port = dgid
    ? fitting.reduce((best, next) => (nearness(next, dgid) > nearness(best, dgid) ? next : best))
    : fitting[0];
  if (port.kind !== 'listed' || fitting.filter(({ kind }) => kind === 'listed').length === 1) return port;
  throw new UnknownSource(
    'this host has no InfiniBand port, and the route file has several. Name one with "slid" or "sgid"',
  );
}

/** What must stay the same for the paths from these ports to hold. */
export function fingerprintOf(ports: readonly LocalPort[]): string {
  return JSON.stringify(ports.map((port) => ({ ...port, umad: undefined })));
}

function fits(port: LocalPort, { sgid, slid, pkey, dlid }: PathFields): boolean {
  if (!port.isActive || (port.kind === 'roce' && (dlid !== undefined || slid !== undefined))) return false;
  if (pkey !== undefined && !port.pkeys.some((own) => own !== 0 && ((own ^ pkey) & PARTITION_MASK) === 0)) return false;
  if (sgid !== undefined) return port.gid === sgid;
  return slid === undefined || baseLid(slid, port.lmc) === port.lid;
}

/** The length of the common prefix, in bits. On InfiniBand only the subnet prefix is significant. */
function nearness(port: LocalPort, dgid: string): number {
  if (isIpv4Gid(port.gid) !== isIpv4Gid(dgid)) return -1;
  const [own, other] = [bytesOfGid(port.gid), bytesOfGid(dgid)];
  const index = own.findIndex((byte, at) => byte !== other[at]);
  const bits = index < 0 ? 8 * GID_BYTES : 8 * index + Math.clz32(own[index] ^ other[index]) - 24;
  return port.kind !== 'roce' && bits >= 64 ? 8 * GID_BYTES : bits;
}
