// Needs a limit of 20,000 descriptors.
import { expect, test } from 'vitest';
import { startPeer } from '../support/peer.js';
import { KiB } from '../support/tools.js';

const echoAll = ({ state, echo }) => void (state.onConnection = (connection) => echo(connection.stream()));

async function gather({ engine, state }, { address, count }) {
  state.crowd = [];
  let missing = count;
  const join = async () => {
    while (missing-- > 0) state.crowd.push(await engine.connect(address));
  };
  await Promise.all(Array.from({ length: 50 }, join));
}

async function echoOnAll({ state, first }) {
  for (const connection of state.crowd) connection.stream().send('alive');
  const replies = await Promise.all(state.crowd.map((connection) => first(connection.stream())));
  return replies.filter((reply) => String(reply) === 'alive').length;
}

async function residentBytes({ sleep }) {
  for (let pass = 0; pass < 3; pass++) await sleep(20, globalThis.gc());
  return process.memoryUsage.rss();
}

test.each([
  ['tcp', 5000, 64],
  ['udp', 5000, 64],
  ['shm', 1000, 384],
])('a process holds %s connections by the %i, in %i KiB each', async (device, count, mostKiB) => {
  const peers = await Promise.all([0, 1].map(() => startPeer().listen({ devices: [device] })));
  const [client, { address }] = peers;
  await peers[1].run(echoAll);
  await client.run(gather, { address, count: 1 });
  const before = await Promise.all(peers.map((peer) => peer.run(residentBytes)));
  await client.run(gather, { address, count });
  expect(await client.run(echoOnAll)).toBe(count);
  for (const [side, peer] of peers.entries())
    expect(((await peer.run(residentBytes)) - before[side]) / count).toBeLessThan(mostKiB * KiB);
});

test('when stalled peers hold the fragments, new connections are refused and open ones go on', async () => {
  const options = { devices: ['udp'], peerTimeoutMs: 600_000 };
  const [client, frozen, healthy] = await Promise.all([0, 1, 2].map(() => startPeer().listen(options)));
  await healthy.run(echoAll);
  await client.run(gather, { address: frozen.address, count: 5000 });
  const connect = () =>
    client.run(
      async ({ engine, state }, address) => void (state.open = await engine.connect(address)),
      healthy.address,
    );
  const echo = () =>
    client.run(async ({ state, first }) => {
      state.open.stream().send('alive');
      return String(await first(state.open.stream()));
    });
  await connect();

  frozen.child.kill('SIGSTOP');
  await client.run(({ state }) => {
    // Each stream's message takes a fragment of its own.
    for (const connection of state.crowd.slice(0, 4)) for (let id = 0; id < 2000; id++) connection.stream(id).send('x');
    for (const connection of state.crowd) connection.stream().send('x');
  });
  await expect(connect()).rejects.toMatchObject({
    code: 'ERR_NO_RESOURCES',
    message: expect.stringMatching(/fragments/),
  });
  expect(await echo()).toBe('alive');

  frozen.child.kill('SIGCONT');
  await client.run(({ state }) =>
    Promise.all(state.crowd.map((connection) => connection.stream().flush())).then(() => {}),
  );
  await connect();
  expect(await echo()).toBe('alive');
});

test.each(['shm', 'tcp', 'udp'])(
  'a bundle of %s connections rests, and still notices a stopped peer',
  async (device) => {
    const options = { devices: [device], peerTimeoutMs: 2000 };
    const [client, server] = await Promise.all([0, 1].map(() => startPeer().listen(options)));
    await server.run(echoAll);
    await client.run(gather, { address: server.address, count: 600 });
    await client.run(({ sleep }) => sleep(3000));
    expect(await client.run(echoOnAll)).toBe(600);
    server.child.kill('SIGSTOP');
    const { causes, tookMs } = await client.run(async ({ state }) => {
      const start = performance.now();
      const causes = await Promise.all(state.crowd.map(async ({ closed }) => (await closed).code));
      return { causes, tookMs: performance.now() - start };
    });
    expect(new Set(causes)).toEqual(new Set(['ERR_PEER_LOST']));
    // A connection's own limit within a bundle would be 8 s.
    expect(tookMs).toBeLessThan(4000);
  },
);
