// Makes a seed's program: what each side's engine thread, and perhaps a thread beside it, does with one connection.
import { KiB, MiB } from '../support/tools.js';

export const NUMBERED_STREAMS = 3;
/** By one actor. */
export const MAX_OPENED = 2;
export const MAX_QUEUED_BYTES = 4 * 1024 * 1024;

function createRandom(seed) {
  let state = seed;
  const next = () => {
    state = (state + 0x9e3779b9) | 0;
    const mixed = Math.imul(state ^ (state >>> 16), 0x21f0aaad);
    const again = Math.imul(mixed ^ (mixed >>> 15), 0x735a2d97);
    return ((again ^ (again >>> 15)) >>> 0) / 2 ** 32;
  };
  const below = (limit) => Math.floor(next() * limit);
  const pick = (weights) => {
    let left = below(Object.values(weights).reduce((sum, weight) => sum + weight));
    return Object.keys(weights).find((key) => (left -= weights[key]) < 0);
  };
  return { below, pick };
}

const SIZES = { small: 200, packed: 20 * KiB, large: 1.5 * MiB, pastCredit: 11 * MiB };

function createSteps({ below, pick }) {
  return Array.from({ length: 2 + below(14) }, () => ({
    does: pick({ send: 40, write: 25, open: 12, end: 14, flush: 5, destroy: 3, flood: 1 }),
    // Among the streams that the actor has by then.
    stream: below(60),
    byteCount: 1 + below(SIZES[pick({ small: 60, packed: 30, large: 8, pastCredit: 2 })]),
    waits: pick({ no: 10, forTheCall: 4, aTurn: 4, aTimer: 2 }),
  }));
}

function createActor(random, numbered) {
  // For the streams that it gets, in turn.
  const readers = Array.from({ length: 5 }, () =>
    random.pick({ onMessage: 2, onView: 2, iterator: 3, late: 1, duplex: 2 }),
  );
  return { numbered, readers, steps: createSteps(random) };
}

function createSide(random, endings) {
  const { below, pick } = random;
  const sharing = pick({ none: 5, shared: 2, thread: 3 });
  const ids = [...Array(NUMBERED_STREAMS).keys()];
  const threadIds = sharing === 'thread' ? ids.filter(() => below(2) === 0) : [];
  const main = createActor(
    random,
    ids.filter((id) => !threadIds.includes(id)),
  );
  const insert = (does, from) =>
    main.steps.splice(from + below(main.steps.length + 1 - from), 0, { does, waits: 'no' });
  if (sharing !== 'none') insert('share', 0);
  const afterShare = main.steps.findIndex(({ does }) => does === 'share') + 1;
  const ending = pick(endings);
  if (ending !== 'nothing') insert(ending, Math.max(afterShare, main.steps.length >> 1));
  if (sharing !== 'thread') return { main, ending };

  const thread = createActor(random, threadIds);
  const fate = pick({ stays: 6, leaves: 5, isKilled: 1 });
  if (fate !== 'stays') thread.steps.splice(1 + below(thread.steps.length), Infinity, { does: fate, waits: 'no' });
  // Or the thread would mostly find the connection closed.
  if (below(4) > 0) insert('awaitThread', afterShare);
  return { main, thread, ending };
}

export function createProgram(seed) {
  const random = createRandom(seed);
  const endings = { close: 8, dispose: 2, destroyConnection: 1 };
  const sides = [createSide(random, endings), createSide(random, { ...endings, nothing: 6 })];
  return {
    setup: random.pick({ shm: 8, tcp: 8, udp: 2, 'tcp rails': 1 }),
    sides: random.below(2) === 0 ? sides : sides.reverse(),
  };
}
