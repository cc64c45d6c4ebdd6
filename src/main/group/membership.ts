import { setMaxListeners } from 'node:events';
import { asShardwireError, messageOf, protocolError } from '../../shared/base/errors.js';
import { setImmediate, sleep } from '../../shared/base/timers.js';
import { encodeFrame, type Frame } from '../../shared/wire/handshake.js';
import { MAX_REASON_LENGTH, readReason } from '../cm/control-channel.js';
import type { RankLink } from './messaging/rank-link.js';
import type { RankMap } from './rank-map.js';

/** Ranks tend to leave together, and then the ring needs no repair. */
const REPAIR_AFTER_MS = 200;
/** By then a killed member has been reported as lost, unless all its neighbours are busy. */
const GUESS_AFTER_MS = 1500;

export interface MembershipContext {
  /** By member: those that have been used. */
  readonly links: ReadonlyMap<number, RankLink>;
  linkTo(member: number): RankLink;
  onLeft(member: number): void;
  /** `reason` completes the sentence "Rank 3 was lost: ...". */
  onLost(member: number, reason: string): void;
}

/**
 * Tells every member when one has left or been lost, whether or not the two are connected. Each member has a link to
 * those 1, 2, 4, ... positions ahead, and floods events on all its links. So an event has many paths around a member whose
 * event loop is busy, and no member is central.
 */
export class Membership {
  private readonly left = new Set<number>();
  private readonly stopping = new AbortController();
  private unforwarded: number[] = [];
  private isRepairing = false;

  constructor(
    private readonly rankMap: RankMap,
    private readonly context: MembershipContext,
  ) {
    setMaxListeners(0, this.stopping.signal);
  }

  /** Every member must be listening. */
  async connect(): Promise<void> {
    const { rankMap } = this;
    const connects = [];
    for (let distance = 1; distance < rankMap.count; distance *= 2) {
      const member = (rankMap.own + distance) % rankMap.count;
      const isMutual = Number.isInteger(Math.log2(rankMap.count - distance));
      if (isMutual && member < rankMap.own) continue;
      const blame = (error: unknown): never => {
        throw rankMap.blame(asShardwireError(error).code, member, `cannot be reached. ${messageOf(error)}`);
      };
      connects.push(this.context.linkTo(member).connect().catch(blame));
    }
    await Promise.all(connects);
  }

  hasLeft(member: number): boolean {
    return this.left.has(member);
  }

  greeting(): Buffer {
    return encodeFrame('left', { members: [...this.left] });
  }

  /** Returns the last frame for every link. */
  leave(): Buffer {
    this.stopping.abort();
    this.left.add(this.rankMap.own);
    return this.greeting();
  }

  /** Returns the last frame for every link. If this process exits before that has left, it is found lost instead. */
  lose(member: number, reason: string): Buffer {
    this.stopping.abort();
    return encodeFrame('lost', { member, reason: reason.slice(0, MAX_REASON_LENGTH) });
  }

  onFrame(from: number, frame: Frame): void {
    const { count } = this.rankMap;
    if (frame.type === 'left') this.noteLeft(frame.indices('members', count), from);
    else if (frame.type === 'lost') this.context.onLost(frame.integer('member', 0, count - 1), readReason(frame));
    else throw protocolError(`it sent an unexpected "${frame.type}"`);
  }

  /** What others say of a member may be a guess, so one that has a link to this member must say it itself. */
  private noteLeft(members: readonly number[], from: number): void {
    for (const member of members) {
      if (this.stopping.signal.aborted || this.left.has(member) || member === this.rankMap.own) continue;
      if (member !== from && this.context.links.get(member)?.isOpen) continue;
      this.left.add(member);
      if (this.unforwarded.push(member) === 1) setImmediate(() => this.forwardLeft());
      this.context.onLeft(member);
    }
  }

  private forwardLeft(): void {
    if (this.stopping.signal.aborted) return;
    const frame = encodeFrame('left', { members: this.unforwarded });
    this.unforwarded = [];
    for (const [member, link] of this.context.links) if (!this.left.has(member)) link.sendFrame(frame);
    if (!this.isRepairing) this.repairRing().catch(() => undefined);
  }

  /** Keeps a link to the next remaining member, so that those who remain stay in one ring. */
  private async repairRing(): Promise<void> {
    const { own, count } = this.rankMap;
    const { signal } = this.stopping;
    const gone: number[] = [];
    this.isRepairing = true;
    try {
      await sleep(REPAIR_AFTER_MS, undefined, { signal });
      for (let member = (own + 1) % count; member !== own; member = (member + 1) % count) {
        if (!(await this.reaches(member))) gone.push(member);
        else if (!this.left.has(member)) break;
      }
    } finally {
      this.isRepairing = false;
    }
    // These refuse connections, and every member that saw them leave has left too.
    await sleep(GUESS_AFTER_MS, undefined, { signal });
    this.noteLeft(gone, own);
  }

  /** False if its port is closed, or belongs to another process. Any other failure may be transient, and is retried. */
  private async reaches(member: number): Promise<boolean> {
    while (!this.left.has(member)) {
      try {
        await this.context.linkTo(member).connect();
        break;
      } catch (error) {
        const { code, cause } = asShardwireError(error);
        const isClosed = (cause as NodeJS.ErrnoException | undefined)?.code === 'ECONNREFUSED';
        if (isClosed || code === 'ERR_AUTH' || code === 'ERR_PROTOCOL') return false;
      }
      await sleep(REPAIR_AFTER_MS, undefined, { signal: this.stopping.signal });
    }
    return true;
  }
}
