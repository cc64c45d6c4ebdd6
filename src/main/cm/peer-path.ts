import type { FabricAddress } from '../../shared/devices/device.js';
import type { Connection } from '../api.js';
import type { PathCache, PathRecord } from '../paths/api.js';

/** Resolves the fabric path for one offer's link, and invalidates the cached record if that link fails. */
export class PeerPath {
  private peer: FabricAddress | undefined = undefined;

  constructor(private readonly paths: PathCache) {}

  /** Queries by both LID and GID, so a record from before either changed never matches. */
  find(own: FabricAddress, peer: FabricAddress, signal: AbortSignal, pkey?: number): Promise<PathRecord> {
    const query = { sgid: own.gid, slid: own.lid, dgid: peer.gid, dlid: peer.lid, reversible: true, pkey };
    return this.paths.resolve(query, { signal }).then((record) => {
      this.peer = peer;
      return record;
    });
  }

  /** If the link cannot be established or is lost, the next one queries the fabric again. */
  follow(connecting: Promise<Pick<Connection, 'closed'>>): void {
    const { peer } = this;
    if (!peer) return;
    const forget = (): void => this.paths.invalidate({ dlid: peer.lid, dgid: peer.gid });
    void connecting.then(async ({ closed }) => {
      if ((await closed)?.code === 'ERR_PEER_LOST') forget();
    }, forget);
  }
}
