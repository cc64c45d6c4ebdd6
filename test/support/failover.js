// Traffic that shows any loss, repeat or reordering, for tests that cut rails under it. Each side is a `Peer`.
import { expect } from 'vitest';
import { sleep } from './tools.js';

/** Each side sends numbered messages of many sizes on two streams, and adds to a word of the other's. */
async function startTraffic({ connection, engine, state, pattern, isPattern, first, sleep }, { maxBytes, pauseMs }) {
  const sizeOf = (id, index) => (id === 1 ? (Math.imul(index + 1, 0x9e3779b1) >>> 0) % maxBytes : index % 200);
  Object.assign(state, { stops: false, pauseMs });
  const region = engine.allocate(8);
  connection.stream(0).send(connection.expose(region, 'readwrite').key);
  const remote = await connection.openRegion(await first(connection.stream(0)));
  const counts = (state.counts = { sent: [0, 0, 0], received: [0, 0, 0], adds: 0, faults: [] });

  const exchange = async (id) => {
    const stream = connection.stream(id);
    stream.onView((view) => {
      const index = counts.received[id]++;
      if (!isPattern(view, sizeOf(id, index), index)) counts.faults.push(`message ${index} of stream ${id}`);
    });
    while (!state.stops) {
      const index = counts.sent[id]++;
      await stream.write(pattern(sizeOf(id, index), index));
      if (state.pauseMs || (id === 2 && index % 8 === 0)) await sleep(state.pauseMs ?? 2);
    }
    stream.end();
    await stream.ended;
  };
  const add = async () => {
    for (; !state.stops; counts.adds++) {
      const earlier = await remote.fetchAdd(0, 1n);
      if (earlier !== BigInt(counts.adds)) counts.faults.push(`add ${counts.adds} found ${earlier}`);
      if (state.pauseMs) await sleep(state.pauseMs);
    }
  };
  state.word = () => Number(Buffer.from(region.bytes).readBigUInt64LE());
  state.traffic = Promise.all([exchange(1), exchange(2), add()]);
  state.traffic.catch((error) => counts.faults.push(error.message));
}

export class Traffic {
  /** `pauseMs` follows each message and addition. */
  static async start(client, server, maxBytes, pauseMs) {
    await Promise.all([client, server].map((side) => side.run(startTraffic, { maxBytes, pauseMs })));
    return Object.assign(new Traffic(), { sides: [client, server] });
  }

  setPause(pauseMs) {
    return this.#onBoth(({ state }, pauseMs) => void (state.pauseMs = pauseMs), pauseMs);
  }

  async look() {
    const sides = await this.#onBoth(({ state, connection }) => ({ ...state.counts, ...connection.stats() }));
    expect(sides.flatMap(({ faults }) => faults)).toEqual([]);
    return sides;
  }

  /** Until `holds(now, before)` on both sides. */
  async until(holds) {
    const before = await this.look();
    while (!(await this.look()).every((now, side) => holds(now, before[side]))) await sleep(20);
  }

  untilAllCarry() {
    return this.until((now, before) =>
      now.links.every(({ up, bytesSent }, rail) => up && bytesSent > before.links[rail].bytesSent + 50_000),
    );
  }

  async untilCarriedWithout(rail) {
    await this.until(({ links }) => !links[rail].up);
    await this.until((now, before) => now.adds > before.adds + 1 && now.received[1] > before.received[1]);
  }

  /** Checks that each side has got all that the other sent, and closes. */
  async finish() {
    await this.#onBoth(({ state }) => {
      state.stops = true;
      return state.traffic;
    });
    const [client, server] = await this.look();
    expect([client.received, server.received]).toEqual([server.sent, client.sent]);
    expect(await this.#onBoth(({ state }) => state.word())).toEqual([server.adds, client.adds]);
    const left = await this.#onBoth(async ({ connection, engine }) => {
      await connection.close();
      return engine.stats().fragmentsInUse;
    });
    expect(left).toEqual([0, 0]);
    return [client, server];
  }

  #onBoth(action, argument) {
    return Promise.all(this.sides.map((side) => side.run(action, argument)));
  }
}

/** Both engines must have been made. */
export async function connectPeers(client, server, address) {
  await server.run((context) => void (context.connection = undefined));
  await client.run(
    async (context, address) => void (context.connection = await context.engine.connect(address)),
    address,
  );
  await server.run((context) => context.until(() => context.connection));
}
