import type { FabricAddress } from '../../shared/devices/device.js';
import type { Connection } from '../api.js';
import type { PathCache, PathRecord } from '../paths/api.js';

/** The path that one offer's link takes through a fabric, if it takes any. */
export class PeerPath {
  private peer: FabricAddress | undefined = undefined;

  constructor(private readonly paths: PathCache) {}

  /** It asks by both LID and GID, so a record from before either changed is never found. */
  find(own: FabricAddress, peer: FabricAddress, signal: AbortSignal, pkey?: number): Promise<PathRecord> {
    const query = { sgid: own.gid, slid: own.lid, dgid: peer.gid, dlid: peer.lid, reversible: true, pkey };
    return this.paths.resolve(query, { signal }).then((record) => {
      this.peer = peer;
      return record;
    });
  }

  /** If the link cannot be made or is lost, the next one asks the fabric anew. */
  follow(connecting: Promise<Pick<Connection, 'closed'>>): void {
    const { peer } = this;
    if (!peer) return;
    const forget = (): void => this.paths.invalidate({ dlid: peer.lid, dgid: peer.gid });
    void connecting.then(async ({ closed }) => {
      if ((await closed)?.code === 'ERR_PEER_LOST') forget();
    }, forget);
  }
}
