import { randomBytes } from 'node:crypto';
import { unlessAborted, Waiters } from '../../../shared/base/deadline.js';
import { ShardwireError } from '../../../shared/base/errors.js';
import type { Frame } from '../../../shared/wire/handshake.js';
import { PORT_TOKEN_BYTES, writePortName } from '../../../shared/wire/port-name.js';
import type { Conversation } from '../../cm/conversation.js';
import { Door } from '../door.js';
import { deriveSecret } from '../premises.js';
import { LOOPBACK, ownHosts } from './hosts.js';

const MOST_WAITING_JOBS = 64;

/** A port at rank 0, and the other jobs' ranks 0 that wait at it to be accepted. */
export class OpenPort {
  readonly token = randomBytes(PORT_TOKEN_BYTES);
  private readonly door: Door;
  /** Oldest first, with how each arrived. */
  private readonly callers = new Map<Conversation, Frame>();
  private readonly waiters = new Waiters();

  constructor(secret: Buffer | undefined) {
    this.door = new Door(deriveSecret(secret, this.token), (conversation) => this.admit(conversation));
  }

  /** Returns its name. */
  async open(facesNetwork: boolean): Promise<string> {
    const port = await this.door.open(facesNetwork ? undefined : LOOPBACK, 0);
    return writePortName({ hosts: facesNetwork ? ownHosts() : [LOOPBACK], port, token: this.token });
  }

  async nextCaller(signal: AbortSignal): Promise<[Conversation, Frame]> {
    while (this.callers.size === 0) await unlessAborted(signal, this.waiters.wait({ signal }));
    const [caller] = this.callers;
    this.callers.delete(caller[0]);
    return caller;
  }

  close(): void {
    this.door.close();
    for (const { socket } of this.callers.keys()) socket.destroy();
  }

  private async admit(conversation: Conversation): Promise<void> {
    const arrival = await conversation.receive('arrive');
    conversation.checkOpen();
    if (this.callers.size >= MOST_WAITING_JOBS)
      throw new ShardwireError('ERR_NO_RESOURCES', `${MOST_WAITING_JOBS} jobs wait at this port already.`);
    this.callers.set(conversation, arrival);
    conversation.socket.once('close', () => this.callers.delete(conversation));
    this.waiters.settle();
  }
}
