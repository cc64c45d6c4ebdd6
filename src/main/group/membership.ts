import { setMaxListeners } from 'node:events';
import { asShardwireError, messageOf } from '../../shared/base/errors.js';
import { setImmediate, sleep } from '../../shared/base/timers.js';
import { type ControlChannel, MAX_REASON_LENGTH, readReason } from '../cm/control-channel.js';
import { connectToControlServer, ControlServer, part } from './control-server.js';
import type { RankMap } from './rank-map.js';
import { FailureDetector } from './failure-detector.js';

/** Ranks tend to leave together, and then the ring needs no repair. */
const MEND_AFTER_MS = 200;
/** By then a killed member has been reported as lost, unless all its neighbours are busy. */
const GUESS_AFTER_MS = 1500;

export interface Address {
  readonly host: string;
  readonly port: number;
}

export interface MembershipListener {
  onLeft(member: number): void;
  /** `reason` completes the sentence "Rank 3 was lost: ...". */
  onLost(member: number, reason: string): void;
}

/**
 * Tells every member when one has left or been lost, whether or not the two are connected. Each member keeps a
 * membership socket to those 1, 2, 4, ... positions ahead, and floods events to all its neighbours. So an event has
 * many paths around a member whose event loop is busy, and no member is central.
 */
export class Membership {
  private readonly failureDetector = new FailureDetector((member, reason) => this.news.onLost(member, reason));
  private readonly server: ControlServer;
  /** The membership sockets, each with the member at its other end. */
  private readonly lines = new Map<ControlChannel, number>();
  private readonly left = new Set<number>();
  private readonly stopping = new AbortController();
  private addresses: readonly Address[] = [];
  private untold: number[] = [];
  private isMending = false;

  constructor(
    private readonly rankMap: RankMap,
    private readonly secret: Buffer,
    private readonly news: MembershipListener,
  ) {
    setMaxListeners(0, this.stopping.signal);
    this.server = new ControlServer(secret, async (line) => {
      const member = (await line.receive('arrive')).integer('member', 0, rankMap.count - 1);
      this.follow(line, member).catch(() => undefined);
    });
  }

  /** Returns the port. */
  async listen(host: string): Promise<number> {
    const port = await this.server.open(host, 0);
    if (this.isStopped) this.server.close();
    return port;
  }

  /** Every member must be listening. */
  async connect(addresses: readonly Address[]): Promise<void> {
    const { rankMap } = this;
    this.addresses = addresses;
    const calls = [];
    for (let distance = 1; distance < rankMap.count; distance *= 2) {
      const member = (rankMap.own + distance) % rankMap.count;
      const blame = (error: unknown): never => {
        throw rankMap.blame(asShardwireError(error).code, member, `cannot be reached. ${messageOf(error)}`);
      };
      calls.push(this.call(member).catch(blame));
    }
    await Promise.all(calls);
  }

  leave(): Promise<unknown> {
    this.left.add(this.rankMap.own);
    for (const line of this.lines.keys()) void line.send('left', { members: [...this.left] });
    return this.stop();
  }

  /** Writes before it returns, so that the frame is sent even if this process exits next. */
  announceLoss(member: number, reason: string): Promise<unknown> {
    for (const line of this.lines.keys())
      void line.send('lost', { member, reason: reason.slice(0, MAX_REASON_LENGTH) });
    return this.stop();
  }

  private get isStopped(): boolean {
    return this.stopping.signal.aborted;
  }

  private stop(): Promise<unknown> {
    this.stopping.abort();
    this.server.close();
    this.failureDetector.stop();
    const lines = [...this.lines.keys()];
    this.lines.clear();
    return Promise.all(lines.map((line) => part(line)));
  }

  /** Resolves once the other end monitors the socket too. */
  private async call(member: number): Promise<void> {
    const { host, port } = this.addresses[member];
    const { signal } = this.stopping;
    const line = await connectToControlServer({ hosts: [host], port }, this.secret, signal);
    void line.send('arrive', { member: this.rankMap.own });
    await this.follow(line, member);
  }

  /**
   * Resolves on the other end's first frame, which shows that it monitors the socket. A close before that is no loss.
   */
  private async follow(line: ControlChannel, member: number): Promise<void> {
    try {
      this.stopping.signal.throwIfAborted();
      this.lines.set(line, member);
      void line.send('left', { members: [...this.left] });
      await this.hear(line);
    } catch (error) {
      this.lines.delete(line);
      line.socket.destroy();
      throw error;
    }
    void this.watch(line, member);
  }

  private async watch(line: ControlChannel, member: number): Promise<void> {
    try {
      for (;;) await this.hear(line);
    } catch (error) {
      line.socket.destroy();
      if (!this.lines.delete(line) || this.left.has(member)) return;
      const hungUp = asShardwireError(error).code === 'ERR_UNREACHABLE';
      this.failureDetector.raise(
        member,
        hungUp ? 'its process or host went away without closing the group.' : messageOf(error),
      );
    }
  }

  private async hear(line: ControlChannel): Promise<void> {
    const { count } = this.rankMap;
    const frame = await line.receive('left', 'gone', 'lost');
    if (frame.type === 'left') this.noteLeft(frame.indices('members', count));
    else if (frame.type === 'gone') this.noteGone(frame.indices('members', count));
    else if (!this.isStopped) this.news.onLost(frame.integer('member', 0, count - 1), readReason(frame));
  }

  /** Members presumed to have left. What this member knows directly takes precedence. */
  private noteGone(guessed: readonly number[]): void {
    const watched = new Set([this.rankMap.own, ...this.lines.values()]);
    const members = guessed.filter(
      (member) => !watched.has(member) && !this.failureDetector.has(member) && !this.left.has(member),
    );
    if (this.isStopped || members.length === 0) return;
    for (const member of members) this.left.add(member);
    for (const line of this.lines.keys()) void line.send('gone', { members });
    for (const member of members) this.news.onLeft(member);
  }

  private noteLeft(members: readonly number[]): void {
    for (const member of members) {
      if (this.isStopped || this.left.has(member) || member === this.rankMap.own) continue;
      this.left.add(member);
      this.failureDetector.clear(member);
      // Forward only after every socket has been read: a write to a closed one would discard its unread last frame.
      if (this.untold.push(member) === 1) setImmediate(() => this.passOn());
      this.news.onLeft(member);
    }
  }

  private passOn(): void {
    const members = this.untold;
    this.untold = [];
    for (const [line, member] of this.lines) if (!this.left.has(member)) void line.send('left', { members });
    if (!this.isMending) this.mend().catch(() => undefined);
  }

  /** Keeps a socket to the next remaining member, so that those who remain stay in one ring. */
  private async mend(): Promise<void> {
    const { own, count } = this.rankMap;
    const { signal } = this.stopping;
    const gone: number[] = [];
    this.isMending = true;
    try {
      await sleep(MEND_AFTER_MS, undefined, { signal });
      for (let member = (own + 1) % count; member !== own; member = (member + 1) % count) {
        if (this.left.has(member)) continue;
        if (![...this.lines.values()].includes(member) && !(await this.reaches(member))) gone.push(member);
        else if (!this.left.has(member)) break;
      }
    } finally {
      this.isMending = false;
    }
    // These refuse connections, and every member that saw them leave has left too.
    await sleep(GUESS_AFTER_MS, undefined, { signal });
    this.noteGone(gone);
  }

  /** False if its port is closed, or belongs to another process. Any other failure may be transient, and is retried. */
  private async reaches(member: number): Promise<boolean> {
    const { signal } = this.stopping;
    while (!this.left.has(member)) {
      try {
        await this.call(member);
        break;
      } catch (error) {
        const { code, cause } = asShardwireError(error);
        const isClosed = (cause as NodeJS.ErrnoException | undefined)?.code === 'ECONNREFUSED';
        if (isClosed || code === 'ERR_AUTH' || code === 'ERR_PROTOCOL') return false;
      }
      await sleep(MEND_AFTER_MS, undefined, { signal });
    }
    return true;
  }
}
