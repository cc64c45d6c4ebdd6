// Needs root and Debian's iproute2, nftables and ethtool.
import { execFile, execFileSync } from 'node:child_process';
import { promisify } from 'node:util';
import { describe, expect, test } from 'vitest';
import { startPeer } from '../support/peer.js';
import { layCable, SECRET } from './cable.js';

const MINUTE = 60_000;

async function runIn(host, args, env) {
  const [command, ...rest] = [...host.prefix, process.execPath, ...args];
  const options = { env: { ...process.env, NO_COLOR: '1', SHARDWIRE_SECRET: SECRET, ...env }, timeout: 9 * MINUTE };
  try {
    return (await promisify(execFile)(command, rest, options)).stdout;
  } catch (error) {
    throw new Error(error.stdout.slice(-1000), { cause: error });
  }
}

// At 10% the kernel's TCP, which carries the handshakes, takes seconds for some and misses their deadline by chance.
describe.each([[0], [1], [10, 'udp']])('udp between two hosts at a loss of %d percent', (percent, ...only) => {
  const tags = percent === 1 ? [] : ['thorough'];

  async function runConformance(...filter) {
    const { a, b, countLost } = layCable(percent, ...only);
    const args = ['node_modules/vitest/vitest.mjs', 'run', '--project=suite', 'conformance', ...filter];
    const env = { SETUPS: 'udp auto', PEER_PREFIX: b.prefix.join(' '), PEER_HOST: b.address, OWN_HOST: a.address };
    const output = await runIn(a, args, env);
    expect(countLost() > 0).toBe(percent > 0);
    return output;
  }

  test('passes the conformance suite', { timeout: 10 * MINUTE, tags }, async () => {
    expect(await runConformance('--tagsFilter=!huge')).toMatch(/Tests +\d\d+ passed/);
  });

  test('passes its huge tests below 1 GiB', { timeout: 10 * MINUTE, tags: 'thorough' }, async () => {
    expect(await runConformance('--tagsFilter=huge', '-t', '^(?!.*1 GiB)')).toMatch(/Tests +\d+ passed/);
  });

  test('passes a stress run', { timeout: 10 * MINUTE, tags }, async () => {
    const { a, b } = layCable(percent, ...only);
    const where = ['--host', b.address, '--server-prefix', b.prefix.join(' ')];
    expect(await runIn(a, ['test/stress/main.js', '--device=udp', '--seconds=10', ...where])).toMatch(/^Passed/m);
  });
});

async function connectAcross({ a, b }, devices, host = b.address) {
  const options = { devices, secret: SECRET };
  const [client, server] = await Promise.all([
    startPeer(a.prefix).listen(options),
    startPeer(b.prefix).listen(options, { host: '::' }),
  ]);
  await server.run(({ state, echo }) => void (state.onConnection = (connection) => echo(connection.stream())));
  const connection = await client.run(
    async (context, address) => {
      const { device, skipped } = (context.connection = await context.engine.connect(address));
      return { device, skipped };
    },
    `${host}:${server.address.split(':').at(-1)}`,
  );
  const isEchoed = () =>
    client.run(async ({ connection, pattern, isPattern, first }) => {
      connection.stream().send(pattern(16 * 2 ** 20));
      return isPattern(await first(connection.stream()), 16 * 2 ** 20);
    });
  return { ...connection, isEchoed };
}

const runOn = ({ prefix: [command, ...args] }, line) => execFileSync(command, [...args, ...line.split(' ')]);

test.each([
  ['input', 'no datagram came back'],
  ['output', 'EPERM'],
])("a firewall on the connector's %s makes udp give way to tcp", async (hook, reason) => {
  const cable = layCable();
  runOn(
    cable.a,
    `nft add table inet wall { chain udp_ { type filter hook ${hook} priority 0; meta l4proto udp drop; }; }`,
  );
  const { device, skipped, isEchoed } = await connectAcross(cable, ['udp', 'tcp']);
  expect({ device, skipped }).toEqual({
    device: 'tcp',
    skipped: [{ device: 'udp', reason: expect.stringContaining(reason) }],
  });
  expect(await isEchoed()).toBe(true);
});

test.each(['10.213.0.2', '[fd00:213::2]'])('udp to %s goes on when the MTU shrinks', async (host) => {
  const cable = layCable();
  for (const each of [cable.a, cable.b]) runOn(each, 'ip link set eth0 mtu 9001');
  const { isEchoed } = await connectAcross(cable, ['udp:eth0'], host);
  expect(await isEchoed()).toBe(true);
  // One side hears of it from its own kernel. The other's large packets just vanish.
  runOn(cable.b, 'ethtool -K eth0 tx-udp-segmentation off');
  runOn(cable.a, 'ethtool -K eth0 tx-udp-segmentation off');
  runOn(cable.b, 'ip link set eth0 mtu 1300');
  expect(await isEchoed()).toBe(true);
});
