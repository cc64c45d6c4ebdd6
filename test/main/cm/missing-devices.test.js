import { existsSync } from 'node:fs';
import { expect, test } from 'vitest';
import { runProgram } from '../../support/peer.js';

const hasAny = ['/sys/class/infiniband', '/lib/modules', '/proc/net/sctp'].some(existsSync);

test.skipIf(hasAny)('a host without RDMA or SCTP passes them over in silence, and says why when asked', async () => {
  const program = async ({ createEngine }) => {
    const engine = await createEngine({ devices: ['verbs', 'verbs-ud', 'sctp', 'tcp'] });
    const { device, skipped } = await engine.connect((await engine.listen({}, () => {})).address);
    console.log(JSON.stringify({ device, skipped, shards: engine.stats().shards }));
    await engine.close();
  };
  const { status, stdout, stderr } = await runProgram(program);
  expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
  const noRdma = expect.stringMatching(/no RDMA device|built without libibverbs|libibverbs is not installed/);
  expect(JSON.parse(stdout)).toMatchObject({
    device: 'tcp',
    skipped: [
      { device: 'verbs', reason: noRdma },
      { device: 'verbs-ud', reason: noRdma },
      { device: 'sctp', reason: expect.stringMatching(/SCTP, which this kernel lacks/) },
    ],
    shards: [{ device: 'tcp' }],
  });
});
