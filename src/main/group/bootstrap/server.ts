import { randomBytes } from 'node:crypto';
import { unlessAborted } from '../../../shared/base/deadline.js';
import { Deferred } from '../../../shared/base/deferred.js';
import { protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../../shared/base/timers.js';
import { MAX_RANKS } from '../../../shared/wire/group.js';
import { encodeFrame, type FieldValues, type Frame } from '../../../shared/wire/handshake.js';
import { PORT_TOKEN_BYTES } from '../../../shared/wire/port-name.js';
import type { ControlChannel } from '../../cm/control-channel.js';
import { ControlServer, closeGracefully } from './control-server.js';
import type { Credentials } from '../../credentials.js';
import { deriveSecret } from '../context.js';
import { RankMap } from '../rank-map.js';
import { readFailure, readWhole, writeFailure } from './failure.js';
import type { Bootstrap } from './form.js';
import { hostOfPeer, listenHostFor, LOOPBACK } from './hosts.js';

const REPORT_INTERVAL_MS = 50;
const MAX_RANKS_NAMED = 16;

interface JoinedRank {
  readonly control: ControlChannel;
  readonly host: string;
  /** Distinguishes a rank that joins its next group from a second process with the same rank. */
  readonly processToken: string;
}

/**
 * Rank 0's side of the bootstrap: it gathers an entry from every rank and sends all to each. It also reports which
 * ranks are missing, so that any rank's timeout can name them.
 */
export class BootstrapServer {
  readonly server: ControlServer;
  /**
   * The bootstrap has ended. After a success the server keeps listening, to tell a late process that its rank is taken.
   */
  isOver = false;
  private readonly joined = new Map<number, JoinedRank>();
  /** The current round's entries, by rank. In the first round, a rank's entry is its `arrive` frame. */
  private entries = new Map<number, Frame>();
  private round = new Deferred<Frame[]>();
  private hasStarted = false;
  private reporter: NodeJS.Timeout | undefined = undefined;

  constructor(
    private readonly size: number,
    private readonly credentials: Credentials,
    private readonly joining: AbortController,
  ) {
    this.server = new ControlServer(credentials, (control) => this.admit(control));
    joining.signal.addEventListener('abort', () => this.close(writeFailure(joining.signal.reason)));
  }

  /** Completes the sentence "Timed out waiting for ...". */
  get waitingFor(): string {
    const missing = [];
    for (let rank = 1; rank < this.size; rank++) if (!this.entries.has(rank)) missing.push(rank);
    if (missing.length === 0) return 'rank 0 to reach its neighbours';
    const more = missing.length > MAX_RANKS_NAMED ? ` and ${missing.length - MAX_RANKS_NAMED} more` : '';
    const ranks = `${missing.length === 1 ? 'rank' : 'ranks'} ${missing.slice(0, MAX_RANKS_NAMED).join(', ')}${more}`;
    return `${ranks} (of ${this.size}) to ${this.hasStarted ? 'reach the others' : 'arrive'}`;
  }

  async join(): Promise<Bootstrap> {
    await this.collect({});
    this.hasStarted = true;
    const token = randomBytes(PORT_TOKEN_BYTES);
    const listenHost = listenHostFor([...this.joined.values()].map(({ host }) => host));
    for (const { control, host } of this.joined.values()) {
      void control.send('welcome', { token, listenHost, host });
    }
    return {
      rankMap: RankMap.ofGroup(0, this.size),
      secret: deriveSecret(this.credentials.secret, token),
      listenHost,
      ownHost: LOOPBACK,
      signal: this.joining.signal,
      locate: (_, host) => [host],
      exchange: async (entry) => {
        const entries = await this.collect(entry);
        const frame = encodeFrame('cards', { cards: entries });
        // In TLS a write may wait for the event loop, which the application is free to block once it has joined.
        const writes = [...this.joined.values()].map(
          ({ control }) => new Promise((done) => control.socket.write(frame, done)),
        );
        await unlessAborted(this.joining.signal, Promise.all(writes));
        return entries;
      },
    };
  }

  close(failure?: FieldValues): void {
    if (this.isOver) return;
    this.isOver = true;
    clearTimeout(this.reporter);
    if (failure) this.server.close();
    for (const { control } of this.joined.values()) {
      if (failure) void control.send('failure', failure);
      void closeGracefully(control);
    }
  }

  private collect(own: FieldValues): Promise<Frame[]> {
    const { promise } = this.round;
    this.note(0, readWhole(encodeFrame('card', own)));
    return unlessAborted(this.joining.signal, promise);
  }

  private note(rank: number, entry: Frame): void {
    const { entries, round } = this;
    entries.set(rank, entry);
    if (entries.size < this.size) return this.reportSoon();
    this.entries = new Map();
    this.round = new Deferred();
    round.resolve([...entries].sort(([a], [b]) => a - b).map(([, each]) => each));
  }

  private reportSoon(): void {
    if (this.isOver) return;
    this.reporter ??= setTimeout(() => {
      const { waitingFor } = this;
      this.reporter = undefined;
      for (const { control } of this.joined.values()) void control.send('waiting', { waitingFor });
    }, REPORT_INTERVAL_MS);
  }

  private async admit(control: ControlChannel): Promise<void> {
    const arriveFrame = await control.receive('arrive');
    const size = arriveFrame.integer('size', 2, MAX_RANKS);
    const rank = arriveFrame.integer('rank', 1, size - 1);
    const joiner = { control, host: hostOfPeer(control.tcp), processToken: arriveFrame.text('process') };
    const conflict = this.findConflict(rank, size, joiner.host);
    if (!conflict && !this.isOver) {
      this.joined.set(rank, joiner);
      this.note(rank, arriveFrame);
      return void this.follow(rank, control);
    }
    const isEarly = this.isOver && this.joined.get(rank)?.processToken === joiner.processToken;
    void control.send(isEarly ? 'later' : 'failure', writeFailure(conflict));
    void closeGracefully(control);
    if (!this.isOver) this.joining.abort(conflict);
  }

  private findConflict(rank: number, size: number, host: string): ShardwireError | undefined {
    const holder = this.joined.get(rank);
    let problem;
    if (size !== this.size) problem = `says that the group's size is ${size}, but rank 0 says ${this.size}`;
    else if (holder) problem = `was claimed twice, from ${holder.host} and from ${host}`;
    return problem ? new ShardwireError('ERR_INVALID_ARGUMENT', `Rank ${rank} ${problem}.`, { rank }) : undefined;
  }

  private async follow(rank: number, control: ControlChannel): Promise<void> {
    let cause;
    try {
      for (;;) {
        const frame = await control.receive('card', 'failure');
        if (frame.type === 'failure') {
          cause = readFailure(frame);
          // That rank's list of missing ranks may be stale.
          if (cause.code === 'ERR_TIMEOUT')
            cause = new ShardwireError(cause.code, `Rank ${rank} timed out waiting for ${this.waitingFor}.`);
          break;
        }
        if (this.entries.has(rank)) throw protocolError('it spoke out of turn');
        this.note(rank, frame);
      }
    } catch (error) {
      cause = new ShardwireError('ERR_PEER_LOST', `Rank ${rank} was lost while the group formed.`, {
        rank,
        cause: error,
      });
    }
    if (!this.isOver) this.joining.abort(cause);
  }
}
