import { unlessAborted } from '../../../shared/base/deadline.js';
import { messageOf } from '../../../shared/base/errors.js';
import type { FieldValues, Frame } from '../../../shared/wire/handshake.js';
import { LAST_PORT } from '../../cm/address.js';
import { Mesh } from '../mesh.js';
import type { GroupContext } from '../context.js';
import type { RankMap } from '../rank-map.js';
import { unlessFailure, writeFailure } from './failure.js';
import { readHost } from './hosts.js';

/** The out-of-band channel over which members exchange addresses until their mesh is connected. */
export interface Bootstrap {
  readonly rankMap: RankMap;
  readonly secret: Buffer;
  readonly listenHost: string;
  /** This member's address, as its rank 0 sees it. */
  readonly ownHost: string;
  /** Aborts when the bootstrap has failed. */
  readonly signal: AbortSignal;
  /** The addresses at which this member tries the `host` that `member` advertised. */
  locate(member: number, host: string): string[];
  /** An all-gather: every member contributes one entry, and gets all of them in member order. */
  exchange(entry: FieldValues): Promise<Frame[]>;
}

export interface Formed {
  readonly mesh: Mesh;
  readonly listenHost: string;
  readonly ownHost: string;
  /** How this rank reaches its rank 0. */
  readonly rootHost: string;
}

/**
 * Exchanges addresses and makes the first links. Afterwards a member needs another's event loop only for a further
 * one.
 */
export async function form(groupContext: GroupContext, bootstrap: Bootstrap): Promise<Mesh> {
  const { rankMap, listenHost, ownHost } = bootstrap;
  let mesh: Mesh | undefined;
  try {
    const entries = await agree(bootstrap, async () => {
      mesh = new Mesh(groupContext, rankMap, bootstrap.secret);
      return { host: ownHost, port: await mesh.links.listen(listenHost) };
    });
    const formed = mesh as Mesh;
    await agree(bootstrap, async () => {
      await formed.links.connect(
        entries.map((entry, member) => ({
          hosts: bootstrap.locate(member, readHost(entry, 'host')),
          port: entry.integer('port', 1, LAST_PORT),
        })),
      );
      return {};
    });
    return formed;
  } catch (error) {
    mesh?.onLost(rankMap.own, `it could not join. ${messageOf(error)}`);
    throw error;
  }
}

/** Runs a step on every member. If it fails on one, it fails on all, with that one's error. */
async function agree(bootstrap: Bootstrap, step: () => Promise<FieldValues>): Promise<Frame[]> {
  const entry = await unlessAborted(bootstrap.signal, step()).catch(writeFailure);
  return (await bootstrap.exchange(entry)).map(unlessFailure);
}
