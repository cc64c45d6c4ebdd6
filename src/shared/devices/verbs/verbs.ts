import { randomInt } from 'node:crypto';
import { LARGE_FRAGMENT_BYTES } from '../../memory/pool.js';
import { LONGEST_MESSAGE_BYTES } from '../../wire/verbs-message.js';
import type { Device } from '../device.js';
import { connectPair } from './bring-up.js';
import { explainLoss } from './failures.js';
import { meetOverVerbs } from './meet.js';
import { ConnectedQueue } from './connected/queue.js';
import type { PairFacts } from './connected/send-queues.js';
import { findWay, LAST_24_BITS } from './route.js';
import { VerbsStation } from './station.js';

const DEPTH = 128;
/** More makes every entry of the send queue larger. */
const INLINE_BYTES = 192;
/** One for the peer to read, and one for it to write. */
const WINDOWS = 2;

/** A reliable-connected queue pair for each link. The handshake's socket stays, as the lifeline. */
export const verbs: Device = {
  kind: 'verbs',
  probeBytes: 16 * 1024,
  takesSocket: false,
  offloadsBulk: true,
  mostOvertaking: 0,
  firstAnswerMs: 2000,
  explainLoss,

  ...meetOverVerbs({
    openStation: (origin) => VerbsStation.open(origin, LONGEST_MESSAGE_BYTES),

    async makeHalf(meeting, origin, station) {
      const { port } = origin;
      const depth = Math.min(DEPTH, port.mostRequests);
      const canUseWindows = port.hasWindows && port.mostReads > 0 && port.mostMessageBytes >= LARGE_FRAGMENT_BYTES;
      const pair = await station.createPair(true, depth, INLINE_BYTES, canUseWindows ? WINDOWS : 0);
      const hasWindows = pair.windowKeys.length === WINDOWS;
      const sendPsn = randomInt(LAST_24_BITS);
      const fields = { pair: pair.number, psn: sendPsn, hasWindows, mtuBytes: port.mtuBytes };
      return {
        fields,
        async join(peer, frame): Promise<PairFacts> {
          const usesWindows = hasWindows && frame.flag('hasWindows');
          const [peerNumber, receivePsn] = ['pair', 'psn'].map((name) => frame.integer(name, 0, LAST_24_BITS));
          const way = await findWay(meeting, origin, peer);
          // Both ends must cut at one size, so the answer names the one that the listener has taken.
          fields.mtuBytes = way.mtuBytes;
          await connectPair(pair, origin.name, way, { sendPsn, receivePsn, peerNumber, usesWindows });
          return { pair, depth, usesWindows };
        },
        discard: () => station.destroyPair(pair.handle),
      };
    },
  }),

  createQueue: (layout, context) => new ConnectedQueue(layout, context),
};
