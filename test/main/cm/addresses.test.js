// A name with several addresses. All of them are on loopback.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import dns from 'node:dns';
import { once } from 'node:events';
import { connect, createServer, isIP } from 'node:net';
import { pipeline } from 'node:stream';
import { joinGroup } from 'shardwire';
import { expect, onTestFinished, test, vi } from 'vitest';
import { connectToControlServer, ControlServer } from '../../../dist/main/group/bootstrap/control-server.js';
import { freeze } from '../../support/freeze.js';
import { startEngine, startPeer, withCode } from '../../support/peer.js';
import { freePort } from '../../support/ranks.js';
import { block, until } from '../../support/tools.js';

const NAME = 'service.test';

/** With `isBusy`, the event loop is held up for longer than an address's head start, just after the first was called. */
function resolveTo(addresses, isBusy = false) {
  const { lookup } = dns;
  const spy = vi.spyOn(dns, 'lookup').mockImplementation((name, options, done) => {
    if (name !== NAME) return lookup(name, options, done);
    setImmediate(
      done,
      null,
      addresses.map((address) => ({ address, family: isIP(address) })),
    );
    if (isBusy) setImmediate(block, 300);
  });
  onTestFinished(() => spy.mockRestore());
}

/** A stopped server whose backlog is full, so that the kernel drops every further SYN. */
async function startSilentServer(host, port) {
  const peer = startPeer();
  await peer.run(
    async ({ load }, where) => {
      const server = (await load('node:net')).createServer();
      await new Promise((resolve) => server.listen({ ...where, backlog: 1 }, resolve));
    },
    { host, port },
  );
  freeze(peer.child);
  const fillers = [connect(port, host), connect(port, host)];
  onTestFinished(() => fillers.forEach((socket) => socket.destroy()));
  await Promise.all(fillers.map((socket) => once(socket, 'connect')));
}

const attemptsUnderWay = () => process.getActiveResourcesInfo().filter((name) => name === 'ConnectWrap').length;

test.each([
  ['one link', {}, 1],
  ['rails', { devices: ['tcp:lo', 'tcp:lo'], rails: 2 }, 2],
])('the first address still wins after the second was tried, for %s', async (_, options, linkCount) => {
  const engine = await startEngine(options);
  const { port } = await engine.listen({ port: await freePort() }, () => {});
  resolveTo(['127.0.0.1', '::1'], true);
  const connection = await engine.connect(`${NAME}:${port}`);
  expect(connection.remoteAddress).toBe('127.0.0.1');
  expect(connection.stats().links).toHaveLength(linkCount);
});

test("and so it does for a group's rank", async () => {
  const secret = 'the secret of this job';
  const engines = await Promise.all([startEngine({ secret }), startEngine({ secret })]);
  resolveTo(['127.0.0.1', '::1'], true);
  onTestFinished(() => vi.unstubAllEnvs());
  vi.stubEnv('WORLD_SIZE', '2').stubEnv('SHARDWIRE_PORT', String(await freePort()));
  const joins = ['127.0.0.1', NAME].map((host, rank) => {
    vi.stubEnv('RANK', String(rank)).stubEnv('MASTER_ADDR', host);
    return joinGroup(engines[rank]);
  });
  expect(await Promise.all(joins)).toMatchObject([{ rank: 0 }, { rank: 1 }]);
});

test('a rank takes the first address, though rank 0 began to listen only after that had refused', async () => {
  const [port, credentials] = [await freePort(), { secret: Buffer.alloc(32, 1) }];
  const server = new ControlServer(credentials, async () => {});
  const sockets = [];
  const secondAddress = createServer(async (socket) => {
    secondAddress.close();
    await server.open('127.0.0.1', port);
    sockets.push(socket, connect(port, '127.0.0.1'));
    pipeline(socket, sockets.at(-1), socket, () => {});
  });
  onTestFinished(() => {
    for (const each of [server, secondAddress]) each.close();
    for (const socket of sockets) socket.destroy();
  });
  await once(secondAddress.listen(port, '127.0.0.2'), 'listening');
  const target = { hosts: ['127.0.0.1', '127.0.0.2'], port };
  const { tcp } = await connectToControlServer(target, credentials, new AbortController().signal);
  sockets.push(tcp);
  expect(tcp.remoteAddress).toBe('127.0.0.1');
});

test('a silent address does not keep a rank from one where rank 0 begins to listen late', async () => {
  const [port, credentials] = [await freePort(), { secret: Buffer.alloc(32, 1) }];
  const server = new ControlServer(credentials, async () => {});
  onTestFinished(() => server.close());
  await startSilentServer('127.0.0.2', port);
  let hasRefused = false;
  const onSocket = ({ socket }) => socket.once('error', () => (hasRefused = true));
  subscribe('net.client.socket', onSocket);
  onTestFinished(() => void unsubscribe('net.client.socket', onSocket));
  const target = { hosts: ['127.0.0.1', '127.0.0.2'], port };
  const connecting = connectToControlServer(target, credentials, new AbortController().signal);
  await until(() => hasRefused);
  await server.open('127.0.0.1', port);
  const { tcp } = await connecting;
  onTestFinished(() => void tcp.destroy());
  expect(tcp.remoteAddress).toBe('127.0.0.1');
  await until(() => attemptsUnderWay() === 0);
});

test('addresses that are silent or refuse give way, and no attempt outlives the call', async () => {
  const engine = await startEngine({ devices: ['tcp'] });
  const { port } = await engine.listen({ port: await freePort() }, () => {});
  await startSilentServer('127.0.0.2', port);
  resolveTo(['127.0.0.2', '127.0.0.3', '::1', '127.0.0.1']);
  expect(await engine.connect(`${NAME}:${port}`)).toHaveProperty('remoteAddress', '127.0.0.1');
  expect(attemptsUnderWay()).toBe(0);

  await expect(engine.connect(`127.0.0.2:${port}`, { timeoutMs: 20 })).rejects.toEqual(
    withCode('ERR_TIMEOUT', /a connection to 127/),
  );
  await until(() => attemptsUnderWay() === 0);
});

test.each([
  [['::1', '127.0.0.1'], /service\.test:\d+: .*ECONNREFUSED/],
  [[], /ENOTFOUND/],
])('a name with the addresses %j, and no listener, is unreachable', async (addresses, message) => {
  const [engine, port] = await Promise.all([startEngine(), freePort()]);
  resolveTo(addresses);
  await expect(engine.connect(`${NAME}:${port}`)).rejects.toEqual(withCode('ERR_UNREACHABLE', message));
});
