import { constants } from 'node:os';
import { protocolError } from '../../base/errors.js';
import { Drop, type Drops } from '../../link/drops.js';
import { isWhole } from '../../link/reliable/screen.js';
import { addon, checked, errorName, type Loop, systemError } from '../../native/addon.js';
import type { Frame } from '../../wire/handshake.js';
import { Flag, type Identity, identityOf, LAST_GENERATION, type Segment } from '../../wire/segment.js';
import { type Answer, closeEndpoint, type Meeting, type Reception } from '../device.js';
import { checkInterface } from '../network-interface.js';
import { greet, openEndpoint, type UdpEndpoint } from './endpoint.js';
import { readHeaders } from './reader.js';

/** Later knocks are answered by the shard, whose worker may still be starting. */
const WELCOMES = 3;

interface Guest {
  readonly identity: Identity;
  readonly onKnock: (port: number) => void;
}

/**
 * The socket on a listener's port that gets every datagram which is no link's. It waits for the knocks of those that
 * have been answered, to learn their ports, which a NAT may have changed. It never replies to anyone.
 */
export class Door implements Reception {
  private readonly socket: number;
  private readonly reader: Loop;
  /** By token. */
  private readonly guests = new Map<string, Guest>();

  constructor(
    listening: number,
    private readonly drops: Drops,
  ) {
    this.socket = checked(addon.createDatagrams(listening), 'create a UDP socket');
    try {
      const result = addon.bindLike(this.socket, listening, true);
      const code = result === -constants.errno.EADDRINUSE ? 'ERR_ADDRESS_IN_USE' : 'ERR_UNSUPPORTED';
      if (result < 0) throw systemError(code, "listen on the port's number for UDP as well", errorName(result));
      this.reader = readHeaders(this.socket, (segment, byteCount, port) => this.onDatagram(segment, byteCount, port));
    } catch (error) {
      addon.close(this.socket);
      throw error;
    }
  }

  answer(meeting: Meeting, offer: Frame): Answer {
    checkInterface(meeting);
    const generation = offer.integer('generation', 0, LAST_GENERATION);
    const endpoint = openEndpoint(meeting.socket, identityOf(meeting.token, generation));
    return { fields: {}, complete: () => this.admit(endpoint, meeting.signal) };
  }

  close(): void {
    this.reader.close();
    addon.close(this.socket);
  }

  private async admit(endpoint: UdpEndpoint, signal: AbortSignal): Promise<UdpEndpoint> {
    const { socket, lifeline, identity } = endpoint;
    try {
      const port = await this.awaitKnock(identity, signal);
      checked(addon.bindLike(socket, lifeline, true), 'bind a UDP socket');
      // The address is the handshake's, so no knock can turn the link on a third party.
      checked(addon.connectLike(socket, lifeline, port), 'connect a UDP socket');
    } catch (error) {
      await closeEndpoint(endpoint);
      throw error;
    }
    for (let count = 0; count < WELCOMES; count++) greet(endpoint, Flag.Welcome);
    return endpoint;
  }

  private async awaitKnock(identity: Identity, signal: AbortSignal): Promise<number> {
    const key = keyOf(identity);
    signal.throwIfAborted();
    if (this.guests.has(key)) throw protocolError('it used one token twice');
    try {
      return await new Promise((onKnock, reject) => {
        this.guests.set(key, { identity, onKnock });
        signal.addEventListener('abort', () => reject(signal.reason as Error));
      });
    } finally {
      this.guests.delete(key);
    }
  }

  private onDatagram(segment: Segment, byteCount: number, port: number): void {
    if (!isWhole(segment, byteCount)) return this.drops.count(Drop.Malformed);
    const guest = this.guests.get(keyOf(segment));
    if (!guest) return this.drops.count(Drop.WrongToken);
    if (segment.generation !== guest.identity.generation) return this.drops.count(Drop.WrongGeneration);
    if (!(segment.flags & Flag.Knock) || port === 0) return this.drops.count(Drop.Malformed);
    guest.onKnock(port);
  }
}

function keyOf({ tokenLow, tokenHigh }: Identity | Segment): string {
  return `${tokenLow} ${tokenHigh}`;
}
