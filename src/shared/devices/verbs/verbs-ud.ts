import { verbs } from '../../native/verbs.js';
import { identityOf, LAST_GENERATION, nextGeneration } from '../../wire/segment.js';
import type { Device } from '../device.js';
import { openDatagramPair } from './bring-up.js';
import { DatagramQueue, type DatagramFacts, GRH_BYTES } from './datagram-queue.js';
import { explainLoss, made } from './failures.js';
import { meetOverVerbs } from './meet.js';
import { findWay, LAST_24_BITS } from './route.js';
import { VerbsStation } from './station.js';

/** The largest MTU, in whole cache lines. */
const SLOT_BYTES = Math.ceil((4096 + GRH_BYTES) / 64) * 64;
const INLINE_BYTES = 192;

let latestTag = 0;

/** One unreliable-datagram queue pair for each shard, under the reliability layer. */
export const verbsUd: Device = {
  kind: 'verbs-ud',
  probeBytes: 16 * 1024,
  takesSocket: false,
  offloadsBulk: true,
  mostOvertaking: 16_384,
  firstAnswerMs: 2000,
  explainLoss,

  ...meetOverVerbs({
    async openStation(origin) {
      const station = await VerbsStation.open(origin, SLOT_BYTES);
      try {
        const datagrams = await station.createPair(false, station.facts.sendSlots, INLINE_BYTES, 0);
        await openDatagramPair(datagrams, origin.name, origin.port.number);
        station.facts = { ...station.facts, datagrams };
        return station;
      } catch (error) {
        await station.close();
        throw error;
      }
    },

    makeHalf(meeting, origin, { facts }, offer) {
      const generation = offer?.integer('generation', 0, LAST_GENERATION) ?? nextGeneration();
      const tag = (latestTag = (latestTag + 1) & 0x7fff_ffff);
      let address: number | undefined;
      return Promise.resolve({
        fields: { pair: facts.datagrams?.number, tag, generation },
        async join(peer, frame): Promise<DatagramFacts> {
          const peers = {
            peerNumber: frame.integer('pair', 0, LAST_24_BITS),
            peerTag: frame.integer('tag', 0, 0x7fff_ffff),
          };
          const { route, mtuBytes } = await findWay(meeting, origin, peer, origin.port.pkeys[0]);
          ({ handle: address } = await made(verbs().createAddress(facts.handle, route), origin.name));
          return { ...peers, address, tag, mtuBytes, identity: identityOf(meeting.token, generation) };
        },
        discard: () => (address === undefined ? Promise.resolve() : verbs().destroy(address)),
      });
    },
  }),

  createQueue: (layout, context) => new DatagramQueue(layout, context),
};
