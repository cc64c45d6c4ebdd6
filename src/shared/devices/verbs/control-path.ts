import { addon } from '../../native/addon.js';
import type { FieldValues, Frame } from '../../wire/handshake.js';
import type { Device, Endpoint, LinkSetup } from '../device.js';
import { openControlSocket } from '../control-sockets.js';
import { adapterPorts, chooseLocalGid, type LocalGid } from './ports.js';
import { describePort, type PeerPort, readPort } from './path.js';
import type { VerbsContext } from './hca-context.js';

/** One side's part of a link, before it knows the other's. */
export interface LinkHalf {
  readonly fields: FieldValues;
  /** Returns what the endpoint has beside its lifeline and station. */
  join(peer: PeerPort, frame: Frame): Promise<object>;
  discard(): Promise<void>;
}

export interface LinkHalfFactory {
  openHca(local: LocalGid): Promise<VerbsContext>;
  createHalf(setup: LinkSetup, local: LocalGid, hca: VerbsContext, offer: Frame | undefined): Promise<LinkHalf>;
}

/** Both verbs devices meet alike: each side names its port and its half, and joins that to the other's. */
export function verbsControlPath(factory: LinkHalfFactory): Pick<Device, 'ports' | 'offer' | 'listen'> {
  return {
    ports: adapterPorts,

    async offer(setup) {
      const side = await prepare(factory, setup, undefined);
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
      async answer(setup, offer) {
        const side = await prepare(factory, setup, offer);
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

async function prepare(factory: LinkHalfFactory, setup: LinkSetup, offer: Frame | undefined): Promise<Side> {
  // First, as the socket's number is anyone's once node:net has closed it.
  const socket = openControlSocket(setup);
  try {
    const local = await chooseLocalGid(setup, offer && readPort(offer));
    const hca = await setup.findHca(local.name, () => factory.openHca(local));
    const half = await factory.createHalf(setup, local, hca, offer);
    return {
      get fields() {
        return { ...describePort(local), ...half.fields };
      },
      async join(frame) {
        const info = await half.join(readPort(frame), frame);
        return { ...info, socket, mappings: [], hca: hca.info.id, release: () => half.discard() };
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
