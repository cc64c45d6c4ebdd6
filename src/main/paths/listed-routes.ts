import { bytesOfGid, NO_GID, readGid } from '../../shared/wire/gid.js';
import type { PathFields, PathRecord } from '../../shared/wire/path-record.js';
import { baseLid, type LocalPort } from './local-port.js';
import { matches } from './query.js';
import { readRouteFile, type Section } from './route-file.js';
import { type Destination, type PathSource, PLAIN_RECORD } from './source.js';

const GUID_OFFSET = 8;
const DEFAULT_PREFIX = 'fe80::';
/** The file has none. This is OpenSM's default. */
const PACKET_LIFETIME = 18;

/**
 * Path records from the route file. Where there is a fabric to query instead, an invalidated route is not used again.
 */
export class ListedRoutes implements PathSource {
  /** The sections with routes, for a host that has no InfiniBand port. */
  readonly ports: readonly LocalPort[];
  private readonly byLid: Map<number, Section>;
  private readonly byGuid: Map<bigint, Section>;
  private readonly invalidated = new Set<Section | number>();
  private isAllInvalidated = false;

  static async read(file: string, ports: readonly LocalPort[]): Promise<ListedRoutes> {
    const guids = ports.filter(({ kind }) => kind === 'infiniband').map(({ gid }) => guidOf(gid));
    return new ListedRoutes(await readRouteFile(file, (guid) => guids.length === 0 || guids.includes(guid)));
  }

  private constructor(sections: readonly Section[]) {
    this.byLid = new Map(sections.map((section) => [section.lid, section]));
    this.byGuid = new Map(sections.map((section) => [section.guid, section]));
    this.ports = sections
      .filter(({ routes }) => routes.size > 0)
      .map(({ guid, lid, lmc = 0 }) => {
        const gid = gidOf(DEFAULT_PREFIX, guid);
        return {
          kind: 'listed',
          name: "the route file's port",
          isActive: true,
          gid,
          lid,
          lmc,
          pkeys: [PLAIN_RECORD.pkey],
        };
      });
  }

  find(port: LocalPort, query: PathFields, fresh: boolean): PathRecord | undefined {
    const own = this.byGuid.get(guidOf(port.gid));
    // A port with another LID than the file's shows that the subnet has been renumbered.
    if (fresh || port.kind === 'roce' || own?.lid !== port.lid) return undefined;
    const dlid = query.dlid ?? this.byGuid.get(guidOf(query.dgid ?? NO_GID))?.lid ?? 0;
    const route = own.routes.get(dlid);
    const peer = this.sectionOf(dlid, port.lmc);
    const isInvalidated =
      this.isAllInvalidated || this.invalidated.has(dlid) || (peer !== undefined && this.invalidated.has(peer));
    if (!route || (isInvalidated && port.kind !== 'listed')) return undefined;
    const record = {
      ...PLAIN_RECORD,
      ...route,
      dgid: peer ? gidOf(port.gid, peer.guid) : NO_GID,
      sgid: port.gid,
      dlid,
      slid: query.slid !== undefined && baseLid(query.slid, port.lmc) === port.lid ? query.slid : port.lid,
      pkey: port.pkeys[0],
      packetLifetime: peer === own ? 0 : PACKET_LIFETIME,
    };
    return matches(record, query) ? record : undefined;
  }

  invalidate(destination: Destination | undefined): void {
    const { dlid = 0, dgid = NO_GID } = destination ?? {};
    this.isAllInvalidated ||= !destination;
    for (const each of [dlid, this.byLid.get(dlid), this.byGuid.get(guidOf(dgid))])
      if (each) this.invalidated.add(each);
  }

  /** A heading without an LMC is taken to have the local port's, as a subnet has one for all adapters. */
  private sectionOf(lid: number, ownLmc: number): Section | undefined {
    for (let lmc = 0; lmc < 8; lmc++) {
      const section = this.byLid.get(baseLid(lid, lmc));
      if (section) return lmc <= (section.lmc ?? ownLmc) ? section : undefined;
    }
    return undefined;
  }
}

function guidOf(gid: string): bigint {
  return bytesOfGid(gid).readBigUInt64BE(GUID_OFFSET);
}

function gidOf(neighbour: string, guid: bigint): string {
  const bytes = bytesOfGid(neighbour);
  bytes.writeBigUInt64BE(guid, GUID_OFFSET);
  return readGid(bytes, 0);
}
