// @module-tag slow
import { readFileSync } from 'node:fs';
import { expect, test } from 'vitest';
import { startEngine, startPeer } from '../../support/peer.js';
import { KiB, MiB, pattern, until } from '../../support/tools.js';

const options = { devices: ['shm'] };

/** By the kernel's count. */
function sharedBytesOf({ child }) {
  return KiB * Number(/RssShmem:\s+(\d+)/.exec(readFileSync(`/proc/${child.pid}/status`, 'utf8'))[1]);
}

async function startEchoServer() {
  const server = await startPeer().listen(options);
  await server.run(({ state, echo }) => void (state.onConnection = (connection) => echo(connection.stream())));
  return server;
}

/** Resolves when every message has come back whole. */
async function burst(connection, messageBytes, count) {
  const stream = connection.stream();
  const message = pattern(messageBytes, count);
  for (let index = 0; index < count; index++) stream.send(message);
  let left = count;
  for await (const echo of stream) {
    expect(echo.equals(message)).toBe(true);
    if (--left === 0) break;
  }
}

test.each([false, true])(
  'clients that had a burst give their memory back once quiet (shared: %s)',
  async (isShared) => {
    const server = await startEchoServer();
    const engines = await Promise.all([1, 2, 3].map(() => startEngine(options)));
    const connections = await Promise.all(engines.map((engine) => engine.connect(server.address)));
    if (isShared) for (const connection of connections) connection.share();
    await Promise.all(connections.map((connection) => burst(connection, MiB, 8)));
    expect(sharedBytesOf(server)).toBeGreaterThan(MiB);
    for (let round = 0; round < 100; round++) await Promise.all(connections.map((each) => burst(each, 1000, 1)));
    await until(() => sharedBytesOf(server) <= connections.length * 16 * KiB);
    await until(() => engines.every((engine) => engine.stats().sharedMemoryBytes === 128 * KiB));
    await Promise.all(connections.map((connection) => burst(connection, MiB, 2)));
  },
);

test('hundreds of busy connections between two engines share one arena each way', async () => {
  const [server, engine] = await Promise.all([startEchoServer(), startEngine(options)]);
  const connections = await Promise.all(Array.from({ length: 300 }, () => engine.connect(server.address)));
  await Promise.all(connections.map((connection, index) => burst(connection, 64 * KiB, 16 + (index % 5))));
  const { sharedMemoryBytes } = engine.stats();
  expect(sharedMemoryBytes).toBeGreaterThan(connections.length * 128 * KiB);
  expect(sharedMemoryBytes).toBeLessThanOrEqual(connections.length * 128 * KiB + 2 * 65 * MiB);
  await Promise.all(connections.map((connection) => connection.close()));
  expect(engine.stats().sharedMemoryBytes).toBe(0);
  await until(() => sharedBytesOf(server) === 0);
});

test("a view's buffer shows nothing that was sent to another engine", async () => {
  const server = await startPeer().listen(options);
  await server.run(({ state }) => {
    // The second is shorter, so it would not cover the first.
    state.onConnection = (connection) =>
      connection
        .stream()
        .send(Buffer.alloc(connection.privateData.length > 16 ? 30_000 : 60_000, connection.privateData));
  });
  const secrets = ['the first secret', 'the second secret'];
  const seen = [];
  for (const secret of secrets) {
    const connection = await (await startEngine(options)).connect(server.address, { privateData: Buffer.from(secret) });
    seen.push(
      await new Promise((resolve) =>
        connection
          .stream()
          .onView(({ buffer }) => resolve(secrets.filter((each) => Buffer.from(buffer).includes(each)))),
      ),
    );
  }
  expect(seen).toEqual(secrets.map((secret) => [secret]));
});
