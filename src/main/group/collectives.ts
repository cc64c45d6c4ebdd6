import { type Deadline, within } from '../../shared/base/deadline.js';
import { messageOf, ShardwireError } from '../../shared/base/errors.js';
import {
  type Collective,
  COLLECTIVE_STREAM,
  collectiveTag,
  describeCollective,
  readBlocks,
  writeBlocks,
} from '../../shared/wire/group.js';
import type { Mesh } from './mesh.js';
import { ANY } from './messaging/matcher.js';

/**
 * Runs a group's collectives one after another. The next message from a rank is then always the expected one, and its
 * tag reveals ranks that called different collectives.
 */
export class Collectives {
  private count = 0;
  private latest: Promise<unknown> = Promise.resolve();
  private running: Rounds | undefined = undefined;

  constructor(private readonly mesh: Mesh) {}

  /** The work continues past the deadline, since the other ranks depend on it. */
  run<T>(
    kind: Collective,
    root: number,
    deadline: Deadline | undefined,
    work: (rounds: Rounds) => Promise<T>,
  ): Promise<T> {
    this.mesh.checkOpen();
    const rounds = new Rounds(this.mesh, collectiveTag(this.count++, kind, root));
    const result = this.latest.then(() => work((this.running = rounds)));
    this.latest = result.catch(() => undefined);
    const waitingFor = (): string => {
      const awaited = this.running?.awaitedRank;
      if (this.running !== rounds) return `an earlier collective to finish, ahead of ${kind}()`;
      return awaited === undefined ? `${kind}()` : `rank ${awaited} in ${kind}()`;
    };
    return within(deadline, waitingFor, result);
  }
}

/** The algorithms, for one collective. Each takes ceil(log2(size)) rounds. */
export class Rounds {
  awaitedRank: number | undefined = undefined;
  private readonly rank: number;
  private readonly size: number;

  constructor(
    private readonly mesh: Mesh,
    private readonly tag: number,
  ) {
    this.rank = mesh.rankMap.own;
    this.size = mesh.rankMap.size;
  }

  /** A dissemination barrier: each round doubles the number of ranks that a rank knows to have arrived. */
  barrier(): Promise<void> {
    return this.orFailGroup(async () => {
      for (let distance = 1; distance < this.size; distance *= 2) await this.shift(distance, []);
    });
  }

  /** A binomial tree: in each round, every rank that has the data passes it to one that has not. */
  broadcast(root: number, own: Buffer): Promise<Buffer> {
    return this.orFailGroup(async () => {
      const position = (this.rank - root + this.size) % this.size;
      const sends = [];
      let data = own;
      for (let distance = 1; distance < this.size; distance *= 2) {
        if (position >= distance && position < 2 * distance) data = await this.receive(this.rankAt(-distance));
        else if (position < distance && position + distance < this.size)
          sends.push(this.send(this.rankAt(distance), [data]));
      }
      await Promise.all(sends);
      return data;
    });
  }

  /** Bruck's algorithm: a rank holds the blocks from its own onwards, and each round doubles that run. */
  allGather(own: Buffer): Promise<Buffer[]> {
    return this.orFailGroup(async () => {
      const { rank, size } = this;
      let blocks = [own];
      while (blocks.length < size) {
        const count = Math.min(blocks.length, size - blocks.length);
        blocks = blocks.concat(readBlocks(await this.shift(blocks.length, writeBlocks(blocks.slice(0, count))), count));
      }
      return blocks.map((_, from) => blocks[(from - rank + size) % size]);
    });
  }

  /** Sends to the rank `distance` behind, and receives from the one `distance` ahead. */
  private async shift(distance: number, body: readonly Uint8Array[]): Promise<Buffer> {
    const [, data] = await Promise.all([this.send(this.rankAt(-distance), body), this.receive(this.rankAt(distance))]);
    return data;
  }

  private rankAt(offset: number): number {
    return (this.rank + offset + this.size) % this.size;
  }

  private send(rank: number, body: readonly Uint8Array[]): Promise<void> {
    return this.mesh.send(rank, COLLECTIVE_STREAM, this.tag, body);
  }

  private async receive(from: number): Promise<Buffer> {
    this.awaitedRank = from;
    const { tag, data } = await this.mesh.receive(this.mesh.collective, from, ANY);
    this.awaitedRank = undefined;
    if (tag === this.tag) return data;
    const [theirs, ours] = [tag, this.tag].map(describeCollective);
    throw this.mesh.rankMap.blame('ERR_PROTOCOL', from, `called ${theirs}, where rank ${this.rank} called ${ours}.`);
  }

  /** Fails the group if the steps fail: the others would wait forever for a rank that stops halfway. */
  private async orFailGroup<T>(steps: () => Promise<T>): Promise<T> {
    const { mesh } = this;
    try {
      mesh.checkOpen();
      return await steps();
    } catch (error) {
      const culprit = error instanceof ShardwireError ? error.rank : undefined;
      if (!mesh.signal.aborted) mesh.onLost(culprit ?? this.rank, `a collective failed. ${messageOf(error)}`);
      throw error;
    }
  }
}
