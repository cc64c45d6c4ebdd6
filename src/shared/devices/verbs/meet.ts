import { addon } from '../../native/addon.js';
import type { FieldValues, Frame } from '../../wire/handshake.js';
import type { Device, Endpoint, Meeting } from '../device.js';
import { openLifeline } from '../lifelines.js';
import { adapterPorts, chooseOrigin, type Origin } from './ports.js';
import { describePort, type PeerPort, readPort } from './route.js';
import type { VerbsStation } from './station.js';

/** One side's part of a link, before it knows the other's. */
export interface Half {
  readonly fields: FieldValues;
  /** Returns what the endpoint has beside its lifeline and station. */
  join(peer: PeerPort, frame: Frame): Promise<object>;
  discard(): Promise<void>;
}

export interface HalfMaker {
  openStation(origin: Origin): Promise<VerbsStation>;
  makeHalf(meeting: Meeting, origin: Origin, station: VerbsStation, offer: Frame | undefined): Promise<Half>;
}

/** Both verbs devices meet alike: each side names its port and its half, and joins that to the other's. */
export function meetOverVerbs(maker: HalfMaker): Pick<Device, 'ports' | 'offer' | 'listen'> {
  return {
    ports: adapterPorts,

    async offer(meeting) {
      const side = await prepare(maker, meeting, undefined);
      let isTaken = false;
      return {
        fields: side.fields,
        async complete(answer, ping) {
          const endpoint = await side.join(answer);
          // What comes before the peer's shard has the link would be dropped.
          await ping();
          isTaken = true;
          return endpoint;
        },
        close: () => (isTaken ? undefined : side.discard()),
      };
    },

    listen: () => ({
      async answer(meeting, offer) {
        const side = await prepare(maker, meeting, offer);
        try {
          const endpoint = await side.join(offer);
          return { fields: side.fields, complete: () => endpoint };
        } catch (error) {
          await side.discard();
          throw error;
        }
      },
    }),
  };
}

interface Side {
  readonly fields: FieldValues;
  join(frame: Frame): Promise<Endpoint>;
  discard(): Promise<void>;
}

async function prepare(maker: HalfMaker, meeting: Meeting, offer: Frame | undefined): Promise<Side> {
  // First, as the socket's number is anyone's once node:net has closed it.
  const socket = openLifeline(meeting);
  try {
    const origin = await chooseOrigin(meeting, offer && readPort(offer));
    const station = await meeting.findStation(origin.name, () => maker.openStation(origin));
    const half = await maker.makeHalf(meeting, origin, station, offer);
    return {
      get fields() {
        return { ...describePort(origin), ...half.fields };
      },
      async join(frame) {
        const facts = await half.join(readPort(frame), frame);
        return { ...facts, socket, mappings: [], station: station.facts.id, release: () => half.discard() };
      },
      discard() {
        addon.close(socket);
        return half.discard();
      },
    };
  } catch (error) {
    addon.close(socket);
    throw error;
  }
}
