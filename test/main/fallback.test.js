// An engine without the addon. The conformance suite runs on one with NO_ADDON.
// @module-tag slow
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { NO_ADDON_FLAGS } from '../support/addon.js';
import { runProgram, startEngine, startPeer, withCode } from '../support/peer.js';
import { expectFailures, join, variablesFor } from '../support/ranks.js';

const REASON = /needs shardwire's addon.*--no-addons/;
const secret = 'sixteen bytes ok';
const startBarePeer = () => startPeer([], NO_ADDON_FLAGS);

test('it warns once, with the cause', async () => {
  const program = async ({ createEngine }) => {
    for (let count = 0; count < 3; count++) await (await createEngine()).close();
  };
  const { status, stderr } = await runProgram(program, undefined, { env: { NODE_OPTIONS: '--no-addons' } });
  expect([status, stderr.match(/\[SHARDWIRE_NO_ADDON\].*--no-addons/g)?.length]).toEqual([0, 1]);
});

test('skipped gives each device its own reason, on both sides', async () => {
  const peer = await startBarePeer().listen({ devices: ['shm', 'tcp'] });
  const connection = await peer.connectFrom(await startEngine({ devices: ['shm', 'tcp'] }));
  const lacking = (device) => ({ device, reason: expect.stringMatching(REASON) });
  expect([connection.device, connection.skipped]).toEqual(['tcp', [lacking('shm')]]);
  expect(await peer.run(({ connection }) => connection.skipped)).toEqual([lacking('shm'), lacking('native tcp')]);

  const skipped = await peer.run(async ({ createEngine }, address) => {
    const engine = await createEngine({ devices: ['tcp:nope', 'tcp'] });
    return (await engine.connect(address)).skipped;
  }, peer.address);
  expect(skipped).toEqual([{ device: 'tcp:nope', reason: expect.not.stringMatching(REASON) }, lacking('native tcp')]);
});

test('doctor says so', async () => {
  const cli = fileURLToPath(new URL('../../dist/bundle/cli.js', import.meta.url));
  const { stdout } = await promisify(execFile)(process.execPath, [...NO_ADDON_FLAGS, cli, 'doctor', '--json']);
  const { addon, devices, limits } = JSON.parse(stdout);
  expect(addon).toEqual({ loaded: false, reason: 'Node was started with --no-addons' });
  expect(devices.filter(({ usable }) => usable)).toEqual([{ device: 'tcp', usable: true, cipher: 'aes-128-gcm' }]);
  expect(limits.map(({ name }) => name)).toEqual(['descriptors']);
});

test('what needs the addon is ERR_UNSUPPORTED with the reason, and the connection goes on', async () => {
  const peer = await startBarePeer().listen();
  const connection = await peer.connectFrom(await startEngine());
  const attempts = [
    ({ createEngine }) => createEngine({ devices: ['shm', 'udp'] }),
    ({ connection }) => connection.share(),
    ({ engine }) => engine.allocate(4096),
    ({ engine }) => engine.listen({ path: '/nowhere/socket' }, () => {}),
    ({ engine }) => engine.listen({ port: 7, reusePort: true }, () => {}),
  ];
  for (const attempt of attempts)
    expectFailures([await peer.run(attempt).catch((error) => error)], 'ERR_UNSUPPORTED', REASON);
  await peer.run(({ connection }) => void connection.onRequest(({ data }) => data));
  expect(String(await connection.request('echo', 'still here'))).toBe('still here');
});

test("a peer's lookup of a region is denied, and the connection goes on", async () => {
  const engine = await startEngine({ devices: ['tcp'] });
  const peer = await startBarePeer().listen();
  const connection = await peer.connectFrom(engine);
  const key = connection.expose(engine.allocate(4096), 'read').key;
  await expect(connection.openRegion(key)).rejects.toEqual(withCode('ERR_ACCESS'));
  connection.stream().send('after');
  await connection.close();
});

test('the event loop turns while handlers work through the messages of many connections', async () => {
  const [connections, each] = [100, 10];
  const peer = await startBarePeer().listen();
  await peer.run((context) => {
    const state = Object.assign(context.state, { total: 0, inTurn: 0, most: 0 });
    const tick = () => {
      Object.assign(state, { most: Math.max(state.most, state.inTurn), inTurn: 0 });
      setImmediate(tick);
    };
    tick();
    const handle = () => void [context.block(0.5), state.total++, state.inTurn++];
    state.onConnection = (connection) => connection.stream().onMessage(handle);
  });
  const engine = await startEngine();
  const streams = [];
  while (streams.length < connections) streams.push((await peer.connectFrom(engine)).stream());
  // So that all sockets are ready in one turn.
  peer.child.kill('SIGSTOP');
  for (const stream of streams) for (let index = 0; index < each; index++) await stream.write('work');
  peer.child.kill('SIGCONT');
  const most = await peer.run(async ({ state, until }, count) => {
    await until(() => state.total === count);
    return Math.max(state.most, state.inTurn);
  }, connections * each);
  expect(most).toBeLessThan(connections);
});

test.each([{}, { secret }])('ranks with and without it are one group, with %j', async (engineOptions) => {
  const ranks = [startBarePeer(), startPeer([], []), startBarePeer()];
  const variables = await variablesFor(ranks.length);
  await Promise.all(ranks.map((peer, rank) => peer.run(join, { variables: variables[rank], engineOptions })));
  const sums = ranks.map((peer) =>
    peer.run(async ({ group }) => {
      const sums = await group.allReduce(new Float32Array(300_001).fill(group.rank + 0.5), 'sum');
      await group.close();
      return [...new Set(sums)];
    }),
  );
  expect(await Promise.all(sums)).toEqual([[4.5], [4.5], [4.5]]);
});

test('on a runtime whose TLS is short of what it needs, nothing goes in the clear instead', async () => {
  const pretend = "data:text/javascript,process.versions.bun='1'";
  const peer = await startPeer([], ['--import', pretend, '--no-warnings']).listen();
  const attempts = [
    ({ createEngine }) => createEngine({ secret: 'sixteen bytes ok' }),
    ({ createEngine }) => createEngine({ tls: {} }),
    async ({ engine, load }) => (await load('shardwire')).joinGroup(engine),
  ];
  for (const attempt of attempts)
    expectFailures([await peer.run(attempt).catch((error) => error)], 'ERR_UNSUPPORTED', /Bun's node:tls/);
  const guarded = await startEngine({ secret });
  await expect(guarded.connect(peer.address)).rejects.toEqual(withCode('ERR_AUTH', /the listener has none/));
});
