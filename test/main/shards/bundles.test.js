// Needs a limit of 20,000 descriptors.
// @module-tag slow
import { expect, test } from 'vitest';
import { connectCrowd, echoAll, echoOnAll } from '../../support/crowd.js';
import { freeze } from '../../support/freeze.js';
import { startPeer } from '../../support/peer.js';

test.each(['shm', 'tcp', 'udp'])(
  'a bundle of %s connections rests, and still notices a stopped peer',
  async (device) => {
    const options = { devices: [device], peerTimeoutMs: 2000 };
    const [client, server] = await Promise.all([0, 1].map(() => startPeer().listen(options)));
    await server.run(echoAll);
    await client.run(connectCrowd, { address: server.address, count: 600 });
    await client.run(({ sleep }) => sleep(3000));
    expect(await client.run(echoOnAll)).toBe(600);
    freeze(server.child);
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
