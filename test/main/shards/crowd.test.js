// Needs a limit of 20,000 descriptors.
// @module-tag slow
import { expect, test } from 'vitest';
import { connectCrowd, echoAll, echoOnAll } from '../../support/crowd.js';
import { startPeer } from '../../support/peer.js';
import { KiB } from '../../support/tools.js';

async function residentBytes({ sleep }) {
  for (let pass = 0; pass < 3; pass++) await sleep(20, globalThis.gc());
  return process.memoryUsage.rss();
}

test.each([
  ['tcp', 5000, 64],
  ['udp', 5000, 64],
  ['shm', 1000, 384],
])('a process holds %s connections by the %i, in %i KiB each', async (device, count, maxKiB) => {
  const peers = await Promise.all([0, 1].map(() => startPeer().listen({ devices: [device] })));
  const [client, { address }] = peers;
  await peers[1].run(echoAll);
  await client.run(connectCrowd, { address, count: 1 });
  const before = await Promise.all(peers.map((peer) => peer.run(residentBytes)));
  await client.run(connectCrowd, { address, count });
  expect(await client.run(echoOnAll)).toBe(count);
  for (const [side, peer] of peers.entries())
    expect(((await peer.run(residentBytes)) - before[side]) / count).toBeLessThan(maxKiB * KiB);
});
