// Needs what test/lab/rdma-vm names.
import { fileURLToPath } from 'node:url';
import { expect, test } from 'vitest';
import { runProgram } from '../support/peer.js';

const prefix = [fileURLToPath(new URL('rdma-vm', import.meta.url))];

async function lookUpOnRoce({ createEngine, load, until }) {
  const { execSync } = await load('node:child_process');
  const { paths } = await createEngine();
  const resolve = (query) =>
    paths.resolve(query).then(
      (record) => ({ ...record, serviceId: 0 }),
      ({ message }) => message,
    );
  const toPeer = { address: '10.77.0.2', sgid: '::ffff:10.77.0.1' };
  const seen = {
    byIp: await resolve(toPeer),
    linkLocal: await resolve({ dgid: 'fe80::ff:fe00:1', sl: 3, trafficClass: 96, mtuBytes: { below: 4096 } }),
    tooLarge: await resolve({ ...toPeer, rateGbps: 400 }),
    byLid: await resolve({ dlid: 4 }),
  };
  execSync('ip link set veth0 mtu 1500');
  await until(async () => (await resolve(toPeer)).mtuBytes === 1024);
  execSync('ip link set veth0 down');
  await until(async () => /^Unknown source/.test(await resolve(toPeer).then(String)));
  console.log(JSON.stringify({ ...seen, queries: paths.stats().routeQueries }));
}

test('on RoCE a record is made from the local port, and follows its changes', { timeout: 300_000 }, async () => {
  const { stdout, stderr, status } = await runProgram(lookUpOnRoce, undefined, { prefix, timeoutMs: 280_000 });
  expect({ stderr, status }).toEqual({ stderr: expect.not.stringContaining('Error'), status: 0 });
  expect(JSON.parse(stdout)).toMatchObject({
    byIp: {
      sgid: '::ffff:10.77.0.1',
      dgid: '::ffff:10.77.0.2',
      dlid: 0,
      slid: 0,
      mtuBytes: 4096,
      hopLimit: 64,
      pkey: 0xffff,
    },
    linkLocal: { sgid: expect.stringMatching(/^fe80::/), sl: 3, trafficClass: 96, mtuBytes: 2048 },
    tooLarge: expect.stringMatching(/rxe0:1 has no path/),
    byLid: expect.stringMatching(/^Unknown source/),
    queries: 0,
  });
});
