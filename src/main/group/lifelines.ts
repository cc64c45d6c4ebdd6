import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { unlessAborted } from '../../shared/base/deadline.js';
import { asShardwireError, messageOf } from '../../shared/base/errors.js';
import { type Conversation, LONGEST_REASON, readReason } from '../cm/conversation.js';
import { callDoor, Door, part } from './door.js';
import type { Roll } from './roll.js';
import { LONGEST_GRACE_MS, Suspicions } from './suspicions.js';

/** A member's own last word may have been lost with its socket, and then comes by way of its other neighbours. */
const HANG_UP_GRACE_MS = 250;
/** Ranks tend to leave together, and then nothing needs mending. */
const MEND_AFTER_MS = 200;

export interface Address {
  readonly host: string;
  readonly port: number;
}

export interface News {
  onLeft(member: number): void;
  /** `reason` completes the sentence "Rank 3 was lost: ...". */
  onLost(member: number, reason: string): void;
}

/**
 * How every member learns that one has left or been lost, whether it is connected to that one or not. Each keeps a
 * socket to the members 1, 2, 4, ... places on, and passes news to all its neighbours. So news has many ways around a
 * member whose event loop is busy, and no member is a hub.
 */
export class Lifelines {
  readonly suspicions = new Suspicions((member, reason) => this.news.onLost(member, reason));
  private readonly door: Door;
  /** With the member at the other end. */
  private readonly lines = new Map<Conversation, number>();
  private readonly left = new Set<number>();
  private readonly stopping = new AbortController();
  private addresses: readonly Address[] = [];
  private untold: number[] = [];
  private isMending = false;

  constructor(
    private readonly roll: Roll,
    private readonly secret: Buffer,
    private readonly news: News,
  ) {
    setMaxListeners(0, this.stopping.signal);
    this.door = new Door(secret, async (line) => {
      this.follow(line, (await line.receive('arrive')).integer('member', 0, roll.count - 1));
    });
  }

  /** Returns the port. */
  async listen(host: string): Promise<number> {
    const port = await this.door.open(host, 0);
    if (this.isStopped) this.door.close();
    return port;
  }

  /** Every member must be listening. */
  async connect(addresses: readonly Address[]): Promise<void> {
    const { roll } = this;
    this.addresses = addresses;
    const calls = [];
    for (let distance = 1; distance < roll.count; distance *= 2) {
      const member = (roll.own + distance) % roll.count;
      const blame = (error: unknown): never => {
        throw roll.blame(asShardwireError(error).code, member, `cannot be reached. ${messageOf(error)}`);
      };
      calls.push(this.call(member).catch(blame));
    }
    await Promise.all(calls);
  }

  leave(): Promise<unknown> {
    this.left.add(this.roll.own);
    for (const line of this.lines.keys()) void line.send('left', { members: [...this.left] });
    return this.stop();
  }

  /** Writes before it returns, so that the news is ahead of this process's own exit. */
  announceLoss(member: number, reason: string): Promise<unknown> {
    for (const line of this.lines.keys()) void line.send('lost', { member, reason: reason.slice(0, LONGEST_REASON) });
    return this.stop();
  }

  private get isStopped(): boolean {
    return this.stopping.signal.aborted;
  }

  private stop(): Promise<unknown> {
    this.stopping.abort();
    this.door.close();
    this.suspicions.stop();
    const lines = [...this.lines.keys()];
    this.lines.clear();
    return Promise.all(lines.map((line) => part(line)));
  }

  /** Resolves once the other end follows the line too. */
  private async call(member: number): Promise<void> {
    const { host, port } = this.addresses[member];
    const { signal } = this.stopping;
    const line = await callDoor({ hosts: [host], port }, this.secret, signal);
    try {
      void line.send('arrive', { member: this.roll.own });
      this.noteLeft((await unlessAborted(signal, line.receive('left'))).indices('members', this.roll.count));
      this.follow(line, member);
    } catch (error) {
      line.socket.destroy();
      throw error;
    }
  }

  private follow(line: Conversation, member: number): void {
    this.stopping.signal.throwIfAborted();
    this.lines.set(line, member);
    void line.send('left', { members: [...this.left] });
    this.read(line).catch((error: unknown) => {
      line.socket.destroy();
      if (!this.lines.delete(line) || this.left.has(member)) return;
      const hungUp = asShardwireError(error).code === 'ERR_UNREACHABLE';
      const reason = hungUp ? 'its process or host went away without closing the group.' : messageOf(error);
      this.suspicions.raise(member, reason, HANG_UP_GRACE_MS);
    });
  }

  private async read(line: Conversation): Promise<never> {
    const { count } = this.roll;
    for (;;) {
      const frame = await line.receive('left', 'lost');
      if (frame.type === 'left') this.noteLeft(frame.indices('members', count));
      else if (!this.isStopped) this.news.onLost(frame.integer('member', 0, count - 1), readReason(frame));
    }
  }

  private noteLeft(members: readonly number[]): void {
    for (const member of members) {
      if (this.isStopped || this.left.has(member) || member === this.roll.own) continue;
      this.left.add(member);
      this.suspicions.clear(member);
      // Once every socket has been read: a write to one that has closed would discard its last word.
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

  /** Keeps a line to the next member that is still there, so that those who remain stay in one ring. */
  private async mend(): Promise<void> {
    const { own, count } = this.roll;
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
    // All who heard them leave have left too. Had one been killed, a suspicion would have run out by then.
    await sleep(2 * LONGEST_GRACE_MS, undefined, { signal });
    this.noteLeft(gone);
  }

  private async reaches(member: number): Promise<boolean> {
    try {
      await this.call(member);
      return true;
    } catch (error) {
      if (this.isStopped || asShardwireError(error).code === 'ERR_NO_RESOURCES') throw error;
      return false;
    }
  }
}
