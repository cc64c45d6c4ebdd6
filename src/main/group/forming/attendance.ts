import { randomUUID } from 'node:crypto';
import { unlessAborted } from '../../../shared/base/deadline.js';
import { Deferred } from '../../../shared/base/deferred.js';
import { asShardwireError, protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { sleep } from '../../../shared/base/timers.js';
import type { Frame } from '../../../shared/wire/handshake.js';
import { PORT_TOKEN_BYTES } from '../../../shared/wire/port-name.js';
import { type Conversation, LONGEST_REASON } from '../../cm/conversation.js';
import { callDoor, part } from '../door.js';
import { deriveSecret } from '../premises.js';
import { Roll } from '../roll.js';
import { readFailure, writeFailure } from './failure.js';
import type { Council } from './form.js';
import { firstRemote, hostOfPeer, readHost } from './hosts.js';
import type { Seat } from './launcher.js';

const LONGEST_PAUSE_MS = 250;
/** For the cards, and for everyone's lifelines. */
const EXCHANGES = 2;
const processToken = randomUUID();

/** Any other rank's side of a join. */
export class Attendance {
  /** Completes the sentence "Timed out waiting for ...". */
  waitingFor = 'rank 0 to answer';
  private conversation: Conversation | undefined = undefined;
  private reply = new Deferred<Frame>();

  constructor(
    private readonly seat: Seat,
    private readonly secret: Buffer | undefined,
    private readonly joining: AbortController,
  ) {
    joining.signal.addEventListener('abort', () => {
      void this.conversation?.send('failure', writeFailure(joining.signal.reason));
      this.dismiss();
    });
  }

  /** Rank 0 may not have started yet, so it calls until the join is given up. */
  async convene(findPlace: () => Promise<{ hosts: string[]; port: number }>): Promise<Council> {
    const { signal } = this.joining;
    for (let pauseMs = 1; ; pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS)) {
      try {
        const conversation = (this.conversation = await callDoor(await findPlace(), this.secret, signal));
        const welcome = await unlessAborted(signal, this.arrive(conversation));
        if (welcome) return this.councilOf(conversation, welcome);
      } catch (error) {
        const { code, message } = asShardwireError(error);
        if (signal.aborted || code !== 'ERR_UNREACHABLE') throw error;
        this.waitingFor = `rank 0 to arrive. ${message.slice(0, -1)}`;
      }
      this.dismiss();
      await unlessAborted(signal, sleep(pauseMs));
    }
  }

  dismiss(): void {
    if (this.conversation) void part(this.conversation);
    this.conversation = undefined;
  }

  /** Undefined if rank 0 is still in its last group. A hang-up before any answer may mean the same. */
  private async arrive(conversation: Conversation): Promise<Frame | undefined> {
    void conversation.send('arrive', { rank: this.seat.rank, size: this.seat.size, process: processToken });
    this.waitingFor = 'the other ranks to arrive';
    const first = await conversation.receive('later', 'waiting', 'welcome', 'failure');
    if (first.type !== 'later') return await this.next(conversation, 'welcome', first);
    this.waitingFor = 'rank 0 to join its next group';
    return undefined;
  }

  private async next(conversation: Conversation, type: 'welcome' | 'cards', first?: Frame): Promise<Frame> {
    const receive = (): Promise<Frame> =>
      conversation.receive('waiting', type, 'failure').catch((cause: unknown) => {
        throw new ShardwireError('ERR_PEER_LOST', 'Rank 0 was lost while the group formed.', { rank: 0, cause });
      });
    for (let frame = first ?? (await receive()); ; frame = await receive()) {
      if (frame.type === type) return frame;
      if (frame.type === 'failure') throw readFailure(frame);
      this.waitingFor = frame.text('waitingFor').slice(0, LONGEST_REASON);
    }
  }

  private councilOf(conversation: Conversation, welcome: Frame): Council {
    const { rank, size } = this.seat;
    const { signal } = this.joining;
    const rootHost = hostOfPeer(conversation.socket);
    const council: Council = {
      roll: Roll.ofGroup(rank, size),
      secret: deriveSecret(this.secret, welcome.bytes('token', PORT_TOKEN_BYTES)),
      listenHost: readHost(welcome, 'listenHost'),
      ownHost: readHost(welcome, 'host'),
      signal,
      locate: (_, host) => firstRemote(host, rootHost),
      exchange: async (card) => {
        signal.throwIfAborted();
        void conversation.send('card', card);
        const cards = (await unlessAborted(signal, this.reply.promise)).frames('cards', size);
        if (cards.length < size) throw protocolError('it left out some ranks');
        return cards;
      },
    };
    this.follow(conversation).catch((error: unknown) => this.joining.abort(error));
    return council;
  }

  /** Reads between exchanges too, so that a failure elsewhere ends whatever this rank is waiting for. */
  private async follow(conversation: Conversation): Promise<void> {
    for (let count = 0; count < EXCHANGES; count++) {
      const cards = await this.next(conversation, 'cards');
      this.reply.resolve(cards);
      this.reply = new Deferred();
    }
  }
}
