import { ShardwireError } from '../../shared/base/errors.js';

/**
 * Maps between ranks and members. A **member** is an index in a mesh: a group's members are its ranks, and of two
 * connected jobs the accepting job's ranks come first. This member can address the `size` members from `first` on.
 */
export class RankMap {
  private constructor(
    readonly own: number,
    readonly count: number,
    readonly first: number,
    readonly size: number,
  ) {}

  static ofGroup(rank: number, size: number): RankMap {
    return new RankMap(rank, size, 0, size);
  }

  static ofTwoJobs(rank: number, ownSize: number, otherSize: number, isAccepting: boolean): RankMap {
    const count = ownSize + otherSize;
    return isAccepting
      ? new RankMap(rank, count, ownSize, otherSize)
      : new RankMap(otherSize + rank, count, 0, otherSize);
  }

  isAddressable(member: number): boolean {
    return member >= this.first && member < this.first + this.size;
  }

  /** The member's rank in its own job. */
  rankOf(member: number): number {
    const boundary = this.first || this.size;
    return member < boundary ? member : member - boundary;
  }

  /** `predicate` completes the sentence "Rank 3 ...". */
  blame(code: string, member: number, predicate: string): ShardwireError {
    const rank = this.rankOf(member);
    const job = this.size === this.count ? '' : this.isAddressable(member) ? ' of the other job' : ' of this job';
    return new ShardwireError(code, `Rank ${rank}${job} ${predicate}`, { rank });
  }
}
