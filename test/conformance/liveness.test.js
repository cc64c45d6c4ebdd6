import { existsSync, writeFileSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import { lacksAddon } from '../support/addon.js';
import { freeze } from '../support/freeze.js';
import { SETUPS, signalFile, startEngine, startPair, startPeer, withCode } from '../support/peer.js';
import { block, collect, countPatterns, first, MiB, pattern, sleep, until } from '../support/tools.js';

async function expectEcho(peer, connection) {
  await peer.run(({ connection, echo }) => echo(connection.stream(77)));
  connection.stream(77).send('alive');
  expect(String(await first(connection.stream(77)))).toBe('alive');
}

describe.each(SETUPS)('lost and busy peers over $device, $way', { tags: 'spawns' }, ({ options }) => {
  test('a killed peer is noticed without any timeout, and only its connection fails', async () => {
    const { peer, engine, connection } = await startPair({ ...options, peerTimeoutMs: 3_600_000 });
    const survivor = await startPeer().listen(options);
    const other = await survivor.connectFrom(engine);
    const stream = connection.stream();
    const pending = [
      stream.write(pattern(30 * MiB)),
      stream.drain(),
      stream.flush(),
      collect(stream),
      connection.close(),
    ];
    const results = Promise.allSettled(pending);
    await peer.kill();
    expect((await results).map(({ reason }) => reason)).toEqual(pending.map(() => withCode('ERR_PEER_LOST')));
    expect(await connection.closed).toEqual(withCode('ERR_PEER_LOST', /hung up/));
    await expectEcho(survivor, other);
  });

  test('a frozen peer is lost after peerTimeoutMs', async () => {
    const { peer, connection } = await startPair({ ...options, peerTimeoutMs: 1000 }, options);
    await expectEcho(peer, connection);
    const frozenAt = performance.now();
    freeze(peer.child);
    connection.stream().send(pattern(20 * MiB));
    await expect(connection.stream(1).flush()).rejects.toEqual(withCode('ERR_PEER_LOST', /silent for 1000 ms/));
    expect(performance.now() - frozenAt).toBeGreaterThan(700);
    expect(performance.now() - frozenAt).toBeLessThan(2000);
  });

  test('a process that was frozen itself does not blame its peer', async () => {
    const { peer, connection } = await startPair(options, { ...options, peerTimeoutMs: 500 });
    freeze(peer.child);
    await sleep(1000);
    peer.child.kill('SIGCONT');
    await sleep(200);
    await expectEcho(peer, connection);
  });

  // Without the addon no worker stands in for a blocked event loop.
  test.skipIf(lacksAddon())('event loops that are blocked, under a flood, are not taken for lost peers', async () => {
    const { peer, connection } = await startPair({ ...options, peerTimeoutMs: 500 });
    const floodAndBlock = async ({ connection, pattern, block, countPatterns }) => {
      const streams = Array.from({ length: 20_000 }, (_, id) => connection.stream(id + 1));
      for (let index = 0; index < 30; index++) connection.stream().send(pattern(2 ** 20, index));
      for (const stream of streams) stream.send('x');
      block(1500);
      const [count] = await Promise.all([countPatterns(connection.stream(), 2 ** 20), connection.close()]);
      return count;
    };
    const theirs = peer.run(floodAndBlock);
    await until(() => connection.stats().messagesReceived > 0);
    expect(await Promise.all([theirs, floodAndBlock({ connection, pattern, block, countPatterns })])).toEqual([30, 30]);
  });

  test.skipIf(lacksAddon('own')).each([
    [3, 64],
    [5000, 64],
    [100, 300_000],
  ])('what send accepted of %i messages of %i bytes leaves while the sender is blocked', async (maxCount, size) => {
    const { peer, connection } = await startPair(options);
    const file = signalFile();
    await peer.run(async ({ connection, load, state }, file) => {
      const { writeFileSync } = await load('node:fs');
      connection.stream().onView(() => writeFileSync(`${file}-${(state.count = (state.count ?? 0) + 1)}`, ''));
    }, file);
    let accepted = 0;
    while (accepted < maxCount && connection.stream().send(pattern(size))) accepted++;
    expect(accepted).toBeGreaterThan(2);
    for (let waited = 0; waited < 20_000 && !existsSync(`${file}-${accepted}`); waited += 5) block(5);
    expect(existsSync(`${file}-${accepted}`)).toBe(true);
    // The message that got false is still sent, and must not add a file while the folder is being removed.
    await peer.run(({ connection }) => connection.stream().pause());
  });

  test.skipIf(lacksAddon('peer'))("flush completes while the peer's event loop is blocked", async () => {
    const { peer, connection } = await startPair(options);
    const file = signalFile();
    const count = peer.run(async ({ connection, load, block, countPatterns }, file) => {
      const { existsSync } = await load('node:fs');
      connection.stream().send('blocking');
      while (!existsSync(file)) block(5);
      return countPatterns(connection.stream(), 1000);
    }, file);
    await first(connection.stream());
    for (let index = 0; index < 1000; index++) connection.stream().send(pattern(1000, index));
    await connection.stream().flush();
    writeFileSync(file, '');
    await connection.close();
    expect(await count).toBe(1000);
  });

  test.skipIf(lacksAddon('peer')).each(['is terminated', 'throws'])(
    'a shard worker that %s fails its connections, and is replaced',
    async (how) => {
      const peer = startPeer();
      const engine = await startEngine(options);
      await peer.listen(options);
      // A second connection waits for the worker to have started.
      await peer.connectFrom(engine);
      const connection = await peer.connectFrom(engine);
      connection.stream().onView(() => {});
      const outcome = await peer.run(async ({ engine, connection, workers, pattern, sleep }, how) => {
        const message = pattern(2 ** 20);
        const flood = (async () => {
          for (;;) await connection.stream().write(message);
        })().catch((error) => error.code);
        await sleep(50);
        // piscina's thread takes every message for its start-up data, and throws at this one.
        if (how === 'throws') workers[0].postMessage(null);
        else workers[0].terminate();
        const { code, message: text } = await connection.closed;
        return { code, text, flood: await flood, stats: engine.stats() };
      }, how);
      expect(outcome).toMatchObject({
        code: 'ERR_INTERNAL',
        flood: 'ERR_INTERNAL',
        stats: { fragmentsInUse: 0, shards: [] },
      });
      expect(outcome.text).toMatch(
        how === 'throws' ? /worker of the \S+ shard has crashed: ./ : /worker of the \S+ shard has stopped/,
      );
      expect(await connection.closed).toEqual(withCode('ERR_PEER_LOST'));
      await expectEcho(peer, await peer.connectFrom(engine));
    },
  );
});
