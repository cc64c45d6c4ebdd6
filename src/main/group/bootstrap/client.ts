import { randomUUID } from 'node:crypto';
import { unlessAborted } from '../../../shared/base/deadline.js';
import { Deferred } from '../../../shared/base/deferred.js';
import { asShardwireError, protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { sleep } from '../../../shared/base/timers.js';
import type { Frame } from '../../../shared/wire/handshake.js';
import { PORT_TOKEN_BYTES } from '../../../shared/wire/port-name.js';
import { type ControlChannel, MAX_REASON_LENGTH } from '../../cm/control-channel.js';
import { connectToControlServer, closeGracefully, type ServerAddress } from './control-server.js';
import type { Credentials } from '../../credentials.js';
import { deriveSecret } from '../context.js';
import { RankMap } from '../rank-map.js';
import { readFailure, writeFailure } from './failure.js';
import type { Bootstrap } from './form.js';
import { firstRemote, hostOfPeer, readHost, withOwnZones } from './hosts.js';
import type { RankInfo } from './launcher.js';

const MAX_PAUSE_MS = 250;
/** One to exchange addresses, and one to confirm that the first links are up. */
const EXCHANGES = 2;
const processToken = randomUUID();

/** The bootstrap of every rank but 0: it connects to rank 0's BootstrapServer, and exchanges addresses through it. */
export class BootstrapClient {
  /** Completes the sentence "Timed out waiting for ...". */
  waitingFor = 'rank 0 to answer';
  private control: ControlChannel | undefined = undefined;
  private reply = new Deferred<Frame>();

  constructor(
    private readonly rankInfo: RankInfo,
    private readonly credentials: Credentials,
    private readonly joining: AbortController,
  ) {
    joining.signal.addEventListener('abort', () => {
      void this.control?.send('failure', writeFailure(joining.signal.reason));
      this.close();
    });
  }

  /** Rank 0 may not have started yet, so this retries until the join is aborted. */
  async join(findTarget: () => Promise<ServerAddress>): Promise<Bootstrap> {
    const { signal } = this.joining;
    for (let pauseMs = 1; ; pauseMs = Math.min(2 * pauseMs, MAX_PAUSE_MS)) {
      try {
        const control = (this.control = await connectToControlServer(await findTarget(), this.credentials, signal));
        const welcome = await unlessAborted(signal, this.arrive(control));
        if (welcome) return this.bootstrapOf(control, welcome);
      } catch (error) {
        const { code, message } = asShardwireError(error);
        if (signal.aborted || code !== 'ERR_UNREACHABLE') throw error;
        this.waitingFor = `rank 0 to arrive. ${message.slice(0, -1)}`;
      }
      this.close();
      await unlessAborted(signal, sleep(pauseMs));
    }
  }

  close(): void {
    if (this.control) void closeGracefully(this.control);
    this.control = undefined;
  }

  /** Undefined if rank 0 is still in its previous group. A disconnect before any answer may mean the same. */
  private async arrive(control: ControlChannel): Promise<Frame | undefined> {
    void control.send('arrive', { rank: this.rankInfo.rank, size: this.rankInfo.size, process: processToken });
    this.waitingFor = 'the other ranks to arrive';
    const first = await control.receive('later', 'waiting', 'welcome', 'failure');
    if (first.type !== 'later') return await this.next(control, 'welcome', first);
    this.waitingFor = 'rank 0 to join its next group';
    return undefined;
  }

  private async next(control: ControlChannel, type: 'welcome' | 'cards', first?: Frame): Promise<Frame> {
    const receive = (): Promise<Frame> =>
      control.receive('waiting', type, 'failure').catch((cause: unknown) => {
        throw new ShardwireError('ERR_PEER_LOST', 'Rank 0 was lost while the group formed.', { rank: 0, cause });
      });
    for (let frame = first ?? (await receive()); ; frame = await receive()) {
      if (frame.type === type) return frame;
      if (frame.type === 'failure') throw readFailure(frame);
      this.waitingFor = frame.text('waitingFor').slice(0, MAX_REASON_LENGTH);
    }
  }

  private bootstrapOf(control: ControlChannel, welcome: Frame): Bootstrap {
    const { rank, size } = this.rankInfo;
    const { signal } = this.joining;
    const rootHost = hostOfPeer(control.tcp);
    const bootstrap: Bootstrap = {
      rankMap: RankMap.ofGroup(rank, size),
      secret: deriveSecret(this.credentials.secret, welcome.bytes('token', PORT_TOKEN_BYTES)),
      listenHost: readHost(welcome, 'listenHost'),
      ownHost: readHost(welcome, 'host'),
      signal,
      locate: (_, host) => withOwnZones(firstRemote(host, rootHost), rootHost),
      exchange: async (entry) => {
        signal.throwIfAborted();
        void control.send('card', entry);
        const entries = (await unlessAborted(signal, this.reply.promise)).frames('cards', size);
        if (entries.length < size) throw protocolError('it left out some ranks');
        return entries;
      },
    };
    this.follow(control).catch((error: unknown) => this.joining.abort(error));
    return bootstrap;
  }

  /** Reads between exchanges too, so that a failure elsewhere ends whatever this rank is waiting for. */
  private async follow(control: ControlChannel): Promise<void> {
    for (let count = 0; count < EXCHANGES; count++) {
      const entries = await this.next(control, 'cards');
      this.reply.resolve(entries);
      this.reply = new Deferred();
    }
  }
}
