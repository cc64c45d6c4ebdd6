import { AsyncLocalStorage } from 'node:async_hooks';
import { describe, expect, test } from 'vitest';
import { lacksAddon } from '../support/addon.js';
import { ifEmulated, SETUPS, sharePair, startEngine, withCode } from '../support/peer.js';
import { block, collect, first, isPattern, KiB, MiB, pattern, until } from '../support/tools.js';

describe.each(SETUPS)('isolation over $device, $way', (setup) => {
  const connect = sharePair(setup);

  test.each(['write', 'a Duplex'])('%s does not keep a lent view, though it has to wait', async (how) => {
    const { connection } = await connect(({ state, pattern }, connection) => {
      // It takes the stream's credit, so all that follows waits.
      connection.stream(1).send(pattern(12 * 2 ** 20));
      connection.stream(2).onMessage((how) => {
        const out = String(how) === 'write' ? connection.stream(1) : connection.stream(1).toDuplex();
        state.out = out;
        connection.stream(0).onView((view) => void out.write(view));
        connection.stream(0).ended.then(() => (out.end(), connection.stream(2).end()));
      });
    });
    connection.stream(2).send(how);
    const sizes = [8, 100, 300, 32 * KiB, 2 * MiB, 8, 100, 300, 32 * KiB, 2 * MiB, MiB, MiB];
    for (const [index, size] of sizes.entries()) {
      connection.stream(0).send(pattern(size, index));
      await connection.stream(0).flush();
    }
    connection.stream(0).end();
    await connection.stream(2).ended;
    const echoed = Buffer.concat((await collect(connection.stream(1))).slice(1));
    expect(echoed.equals(Buffer.concat(sizes.map(pattern)))).toBe(true);
    await connection.close();
  });

  test.skipIf(lacksAddon())('put does not keep a lent view, and get refuses one', async () => {
    const { peer, connection } = await connect(({ engine, state }, connection) => {
      connection.stream(1).send(connection.expose((state.region = engine.allocate(2 ** 20)), 'readwrite').key);
    });
    const remote = await connection.openRegion(await first(connection.stream(1)));
    const puts = [];
    let get;
    connection.stream().onView((view) => {
      puts.push(remote.put(100 * puts.length, view));
      get ??= remote.get(0, view).catch((error) => error);
    });
    // More than can be in flight, so that most wait.
    await peer.run(({ connection, pattern }) => {
      for (let index = 0; index < 200; index++) connection.stream().send(pattern(100, index));
    });
    await until(() => puts.length === 200);
    await Promise.all(puts);
    const into = Buffer.alloc(200 * 100);
    await remote.get(0, into);
    expect(into.equals(Buffer.concat(puts.map((_, index) => pattern(100, index))))).toBe(true);
    expect(await get).toEqual(withCode('ERR_INVALID_ARGUMENT', /lent/));
    await peer.run(({ state }) => state.region.free());
  });

  test("detaching a kept message's buffer harms no other connection, nor the messages that follow", async () => {
    const { peer, engine, connection } = await connect(({ echo }, connection) => echo(connection.stream()));
    const other = await peer.connectFrom(engine);
    other.stream().send('kept');
    const kept = await first(other.stream());
    for (let index = 0; index < 10; index++) connection.stream().send(pattern(50, index));
    connection.stream().end();
    await until(() => connection.stats().messagesReceived === 10);
    const verdicts = [];
    for await (const message of connection.stream()) {
      verdicts.push(isPattern(message, 50, verdicts.length) && message.buffer !== kept.buffer);
      try {
        new ReadableStream({ type: 'bytes', start: (controller) => controller.enqueue(message) });
      } catch {
        // Node 24 refuses.
      }
    }
    expect([String(kept), verdicts]).toEqual(['kept', Array(10).fill(true)]);
    await other.close();
  });

  test('handlers run in the async context in which they were set', async () => {
    const { peer, connection } = await connect();
    const storage = new AsyncLocalStorage();
    const seen = [];
    const note = (name) => () => seen.push(`${name} ${storage.getStore()}`);
    storage.run('a', () => connection.stream(1).onMessage(note('onMessage')));
    storage.run('b', () => connection.stream(2).onView(note('onView')));
    storage.run('c', () => connection.stream(3).toDuplex().on('data', note('data')).on('end', note('end')).end());
    storage.run('d', () => connection.onStream(() => (note('onStream')(), storage.enterWith('entered'))));
    storage.run('e', () => connection.stream(4).signal.addEventListener('abort', note('abort')));
    connection.stream(5).onMessage(note('none'));
    for (const id of [2, 5]) connection.stream(id).pause();
    await peer.run(({ connection }) => {
      for (let count = 0; count < 2; count++) connection.openStream();
      for (const id of [1, 2, 3, 5]) connection.stream(id).send('message');
      connection.stream(3).end();
      connection.stream(4).destroy();
    });
    await until(() => connection.stats().messagesReceived === 4);
    storage.run('a stranger', () => [2, 5].forEach((id) => connection.stream(id).resume()));
    await until(() => seen.length === 8);
    storage.disable();
    const expected = [
      'abort e',
      'data c',
      'end c',
      'none undefined',
      'onMessage a',
      'onStream d',
      'onStream d',
      'onView b',
    ];
    expect(seen.sort()).toEqual(expected);
  });

  test('what a handler enters stays out of the others, also of those that were set in no context', async () => {
    const { peer, connection } = await connect();
    const storage = new AsyncLocalStorage();
    const seen = [];
    connection.stream(1).onView(() => storage.enterWith('entered'));
    connection.stream(2).onView(() => seen.push(storage.getStore()));
    await peer.run(({ connection }) => [2, 1, 2, 2].forEach((id) => connection.stream(id).send('message')));
    await until(() => seen.length === 3);
    storage.disable();
    expect(seen).toEqual([undefined, undefined, undefined]);
  });

  test.each(['a handler', 'a handler that comes late', 'an iterator', 'onStream'])(
    'the event loop turns while a backlog goes to %s, and the close waits for it',
    async (receiver) => {
      const { peer, connection } = await connect();
      const stream = connection.stream();
      let [handled, inThisTurn, max] = [0, 0, 0];
      const handle = () => {
        block(1);
        handled++;
        max = Math.max(max, ++inThisTurn);
      };
      const timer = setInterval(() => (inThisTurn = 0));
      const count = ifEmulated(100, 200);
      if (receiver === 'a handler') stream.onView(handle);
      await peer.run(
        ({ connection }, [count, opens]) => {
          for (let index = 0; index < count; index++)
            void (opens ? connection.openStream() : connection.stream().send('tick'));
          return connection.stream().flush();
        },
        [count, receiver === 'onStream'],
      );
      if (receiver === 'a handler that comes late') stream.onView(handle);
      if (receiver === 'onStream') connection.onStream(handle);
      if (receiver === 'an iterator') {
        (async () => {
          for await (const message of stream) handle(message);
        })().catch(() => {});
      }
      await connection.close();
      clearInterval(timer);
      // Each takes a millisecond or more, so a slower machine handles fewer.
      expect({ handled, isSliced: max < 10 }).toEqual({ handled: count, isSliced: true });
    },
  );

  // A hub reads ahead of the handler.
  test.skipIf(setup.options.shared)('a reset does not overtake the messages that a slow handler is at', async () => {
    const { peer, connection } = await connect();
    let handled = 0;
    connection.stream().onView(() => (block(1), handled++));
    await peer.run(async ({ connection }) => {
      for (let count = 0; count < 50; count++) connection.stream().send('tick');
      await connection.stream().flush();
      connection.stream().destroy();
    });
    expect([await connection.stream().ended, handled]).toEqual([withCode('ERR_RESET'), 50]);
  });

  test('a close waits for a backlog only until its deadline', async () => {
    const { peer, connection } = await connect();
    await peer.run(({ connection }) => {
      for (let count = 0; count < 10_000; count++) connection.stream().send('tick');
      return connection.stream().flush();
    });
    let handled = 0;
    connection.stream().onView(() => (block(1), handled++));
    await connection.close({ timeoutMs: 50 }).catch((error) => expect(error).toEqual(withCode('ERR_TIMEOUT')));
    connection.stream().destroy();
    expect(handled).toBeLessThan(10_000);
  });
});

test("a listener's callbacks run in the async context of listen, whatever an earlier call entered", async () => {
  const storage = new AsyncLocalStorage();
  const engine = await startEngine();
  const seen = [];
  const note = () => {
    seen.push(storage.getStore());
    storage.enterWith('an earlier client');
    return { accept: true };
  };
  const { address } = await storage.run('the server', () => engine.listen({ decide: note }, note));
  for (const count of [2, 4]) {
    await storage.run('a client', () => engine.connect(address));
    await until(() => seen.length === count);
  }
  storage.disable();
  expect(seen).toEqual(Array(4).fill('the server'));
});
