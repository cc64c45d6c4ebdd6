import { protocolError } from '../../base/errors.js';
import { clearTimeout, setTimeout } from '../../base/timers.js';
import { addon, checked, SctpEvent } from '../../native/addon.js';
import type { Answer, Endpoint, Meeting, Reception } from '../device.js';
import { checkInterface } from '../network-interface.js';
import { Associations } from './associations.js';

/** Associations that have not said whose they are. Beyond this the oldest makes way. */
const MOST_STRANGERS = 1024;
const STRANGER_TIMEOUT_MS = 10_000;

/** One socket on the listener's port for each of its addresses in use. An association's first message is a token. */
export class SctpReception implements Reception {
  private readonly doors = new Map<string, Door>();

  answer(meeting: Meeting): Answer {
    checkInterface(meeting);
    const door = this.doors.get(meeting.localAddress) ?? new Door(meeting.socket);
    this.doors.set(meeting.localAddress, door);
    const arrival = door.expect(meeting);
    // It may fail before it is asked for.
    arrival.catch(() => undefined);
    return { fields: {}, complete: () => arrival };
  }

  close(): void {
    for (const door of this.doors.values()) door.close();
  }
}

class Door {
  private readonly associations: Associations;
  private readonly strangers = new Map<number, NodeJS.Timeout>();
  /** By token: each takes its association. */
  private readonly guests = new Map<string, (association: number) => void>();

  constructor(like: number) {
    this.associations = new Associations(like, true, (event, association, message) =>
      this.onNews(event, association, message),
    );
    const result = addon.listenSctp(this.associations.socket);
    if (result < 0) this.associations.close();
    checked(result, 'listen for SCTP');
  }

  async expect({ token, signal }: Meeting): Promise<Endpoint> {
    const key = token.toString('hex');
    signal.throwIfAborted();
    if (this.guests.has(key)) throw protocolError('it used one token twice');
    const result = await new Promise<number>((resolve, reject) => {
      this.guests.set(key, (association) => resolve(this.associations.peelOff(association)));
      signal.addEventListener('abort', () => reject(signal.reason as Error));
    }).finally(() => this.guests.delete(key));
    return { socket: checked(result, 'give an SCTP association a socket'), mappings: [] };
  }

  close(): void {
    for (const timer of this.strangers.values()) clearTimeout(timer);
    this.associations.close();
  }

  private onNews(event: SctpEvent, association: number, message: Buffer): void {
    this.forget(association);
    if (event === SctpEvent.Up) {
      const [oldest] = this.strangers.keys();
      if (this.strangers.size === MOST_STRANGERS) this.turnAway(oldest);
      this.strangers.set(association, setTimeout(() => this.turnAway(association), STRANGER_TIMEOUT_MS).unref());
    } else if (event === SctpEvent.Data) {
      // At once, as the association's next messages are the link's.
      const key = message.toString('hex');
      const take = this.guests.get(key);
      this.guests.delete(key);
      if (take) take(association);
      else this.associations.abort(association);
    }
  }

  private turnAway(association: number): void {
    this.forget(association);
    this.associations.abort(association);
  }

  private forget(association: number): void {
    clearTimeout(this.strangers.get(association));
    this.strangers.delete(association);
  }
}
