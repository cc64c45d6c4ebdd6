import { describe, expect, test } from 'vitest';
import { lacksAddon } from '../support/addon.js';
import {
  bytesSentBy,
  ifEmulated,
  IS_EMULATED,
  scaled,
  SETUPS,
  sharePair,
  startPair,
  withCode,
} from '../support/peer.js';
import { collect, first, isPattern, KiB, MiB, pattern, until } from '../support/tools.js';

// Around the sizes of fragments, ring areas, slabs, packing limits and the credit window, less their headers.
const BOUNDARIES = [2 * KiB, 4 * KiB, 16 * KiB, 64 * KiB, 256 * KiB, 448 * KiB, 512 * KiB, MiB];
const OFFSETS = [
  -353, -352, -41, -40, -33, -32, -17, -16, -9, -8, -7, -1, 0, 1, 7, 8, 9, 55, 56, 57, 103, 104, 105, 128,
];
const SIZES = [
  ...Array.from({ length: 130 }, (_, size) => size),
  ...BOUNDARIES.flatMap((boundary) => OFFSETS.map((offset) => boundary + offset)),
  ...[
    2 * MiB + 120,
    2 * MiB + 121,
    4.25 * MiB,
    4.5 * MiB,
    8 * MiB - 9,
    8 * MiB - 8,
    8 * MiB - 7,
    8 * MiB,
    ifEmulated(16 * MiB, 32 * MiB + 1),
  ],
];

describe.each(SETUPS)('messages over $device, $way', (setup) => {
  const connect = sharePair(setup);

  test.each([
    ['send', 'onView', 0],
    ['write', 'onMessage', 1],
    ['send', 'an iterator', 2],
  ])('every size arrives whole and aligned, from %s to %s', async (method, receiver, turn) => {
    const sizes = SIZES.filter((_, index) => !IS_EMULATED || index % 3 === turn);
    const { peer, connection } = await connect();
    const verdict = peer.run(
      async ({ connection, isPattern }, { sizes, receiver }) => {
        const stream = connection.stream();
        const bad = [];
        let count = 0;
        const check = (message) => {
          const size = sizes[count];
          const ownsBuffer = receiver === 'onView' || size < 65_536 || message.buffer.byteLength === size;
          if (!isPattern(message, size, count++) || message.byteOffset % 8 !== 0 || !ownsBuffer) bad.push(size);
        };
        if (receiver === 'an iterator') for await (const message of stream) check(message);
        else stream[receiver](check);
        return { ended: await stream.ended, count, bad };
      },
      { sizes, receiver },
    );
    const stream = connection.stream();
    for (const [index, size] of sizes.entries()) {
      const message = pattern(size, index);
      if (method === 'write') await stream.write(message);
      else if (!stream.send(message) && index % 3 === 0) await stream.drain();
      message.fill(0xee);
    }
    stream.end();
    expect(await verdict).toEqual({ ended: undefined, count: sizes.length, bad: [] });
  });

  test('1 GiB arrives whole, and a byte more is refused', { tags: 'huge' }, async () => {
    const { peer, connection } = await connect();
    const verdict = peer.run(async ({ connection, first, isPattern }) =>
      isPattern(await first(connection.stream()), 2 ** 30, 5),
    );
    const message = pattern(2 ** 30, 5);
    expect(() => connection.stream().send([message, 'x'])).toThrow(withCode('ERR_TOO_LARGE', /1073741825 bytes/));
    await connection.stream().write(message);
    expect(await verdict).toBe(true);
  });

  test('by default a message has at most 1 GiB', async () => {
    const { connection } = await connect();
    const parts = [...Array(1024).fill(pattern(MiB)), 'x'];
    expect(() => connection.stream().send(parts)).toThrow(withCode('ERR_TOO_LARGE', /maxMessageBytes is 1073741824/));
  });

  test('views of any kind, strings and lists of them are sent as their bytes', async () => {
    const { connection } = await connect(({ echo }, connection) => echo(connection.stream()));
    const floats = Float64Array.of(1.5, -2, 3);
    const large = pattern(3 * MiB + 1);
    const cases = [
      ['héllo 🌍', Buffer.from('héllo 🌍')],
      ['', Buffer.alloc(0)],
      [[], Buffer.alloc(0)],
      [floats.subarray(1), Buffer.from(floats.buffer, 8)],
      [new DataView(floats.buffer, 3, 7), Buffer.from(floats.buffer, 3, 7)],
      [new Int16Array(new SharedArrayBuffer(4)).fill(-2), Buffer.of(0xfe, 0xff, 0xfe, 0xff)],
      [['a', Buffer.alloc(0), Uint16Array.of(0x6362), 'd'], Buffer.from('abcd')],
      [['x', large.subarray(1), '', large], Buffer.concat([Buffer.from('x'), large.subarray(1), large])],
    ];
    const stream = connection.stream();
    for (const [data] of cases) stream.send(data);
    stream.end();
    const echoed = await collect(stream);
    expect(echoed.map((message, index) => message.equals(cases[index][1]))).toEqual(cases.map(() => true));
  });

  test('kept messages stay as they were, and transferring one harms no other', async () => {
    const { connection } = await connect(({ echo }, connection) => echo(connection.stream()));
    const sizes = Array.from({ length: scaled(3000) }, (_, index) =>
      index % 100 === 0 ? 64 * KiB : (index * 37) % 6000,
    );
    const stream = connection.stream();
    const kept = [];
    stream.onMessage((message) => kept.push(message));
    sizes.forEach((size, index) => stream.send(pattern(size, index)));
    stream.end();
    await stream.ended;
    await connection.close();

    kept[100] = structuredClone(kept[100], { transfer: [kept[100].buffer] });
    try {
      structuredClone(kept[1], { transfer: [kept[1].buffer] });
    } catch {
      // Node 20 copies an untransferable buffer; later versions throw.
    }
    expect(sizes.filter((size, index) => !isPattern(kept[index], size, index))).toEqual([]);
  });

  test('a handler that detaches its view harms no other connection, and gets no message that was not sent', async () => {
    const sizes = [8, 300, 8, 300, 300];
    const receive = async (afterEach) => {
      const { connection } = await connect(({ echo }, connection) => echo(connection.stream()));
      const stream = connection.stream();
      const received = [];
      for (const size of sizes) stream.send(pattern(size));
      stream.end();
      stream.onView((view) => (received.push(isPattern(view, sizes[received.length])), afterEach(view)));
      const outcome = await stream.ended;
      connection.destroy();
      return { received, outcome };
    };
    const all = { received: sizes.map(() => true), outcome: undefined };
    let controller;
    new ReadableStream({ type: 'bytes', start: (given) => (controller = given) });
    const careless = await receive((view) => {
      try {
        controller.enqueue(view);
      } catch {
        // Node 24 refuses.
      }
    });
    expect(careless.received).not.toContain(false);
    if (careless.outcome) expect(careless.outcome).toEqual(withCode('ERR_INVALID_ARGUMENT', /detached/));
    else expect(careless).toEqual(all);
    expect(await receive(() => {})).toEqual(all);
  });

  test('a flood in both directions at once keeps its order, and is counted', async () => {
    const { peer, engine, connection } = await connect();
    const count = scaled(500_000);
    const flood = async ({ connection }, count) => {
      const stream = connection.stream();
      let received = 0;
      stream.onView((view) => {
        if (view.length === 64 && view[0] + (view[1] << 8) + (view[2] << 16) === received) received++;
      });
      const message = Buffer.alloc(64);
      for (let index = 0; index < count; index++) {
        message.writeUInt32LE(index);
        if (!stream.send(message)) await stream.drain();
      }
      stream.end();
      await stream.ended;
      return received;
    };
    const before = engine.stats();
    expect(await Promise.all([peer.run(flood, count), flood({ connection }, count)])).toEqual([count, count]);
    const traffic = { messagesSent: count, messagesReceived: count, bytesSent: 64 * count, bytesReceived: 64 * count };
    const links = setup.options.devices.map(() => ({ device: setup.device, up: true }));
    expect(connection.stats()).toMatchObject({ ...traffic, links });
    expect(bytesSentBy(connection)).toBeGreaterThan(64 * count);
    expect(connection.stats().links[0].windowBytes >= 0).toBe(
      !['shm', 'verbs'].includes(setup.device) && !lacksAddon('own'),
    );
    await connection.close();
    expect(connection.stats().links[0].up).toBe(false);
    expect(engine.stats().bytesReceived - before.bytesReceived).toBe(64 * count);
  });

  test.each([0, 50])(
    'no wake-up is lost between bursts and pauses, with spinUs %i',
    { tags: 'spawns' },
    async (spinUs) => {
      const { peer, connection } = await startPair({ ...setup.options, spinUs });
      await peer.run(({ connection, echo }) => echo(connection.stream()));
      const stream = connection.stream();
      let echoed = 0;
      let onEcho;
      stream.onView(() => onEcho(++echoed));
      const large = pattern(300 * KiB);
      for (let round = 0, sent = 0; round < 3000; round++) {
        for (let count = round % 3; count >= 0; count--, sent++) stream.send(round % 97 === 0 ? large : 'ping');
        await new Promise((resolve) => (onEcho = () => echoed === sent && resolve()));
        for (const end = performance.now() + (round % 150) / 1000; performance.now() < end;);
      }
      expect(echoed).toBe(6000);
    },
  );

  test('the smaller maxMessageBytes of the two sides holds for both', { tags: 'spawns' }, async () => {
    const { peer, connection } = await startPair(setup.options, { ...setup.options, maxMessageBytes: 100 });
    const stream = connection.stream();
    for (let count = 0; count < 3; count++) stream.send(pattern(100));
    expect(() => stream.send(pattern(101))).toThrow(withCode('ERR_TOO_LARGE', /maxMessageBytes is 100/));
    await expect(stream.write(pattern(101))).rejects.toEqual(withCode('ERR_TOO_LARGE'));
    await expect(peer.run(({ connection }) => connection.stream().send('x'.repeat(101)))).rejects.toHaveProperty(
      'code',
      'ERR_TOO_LARGE',
    );
    await peer.run(({ connection, echo }) => echo(connection.stream()));
    expect(isPattern(await first(stream), 100)).toBe(true);
    await until(() => connection.stats().messagesReceived === 3);
  });
});
