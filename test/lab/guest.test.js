// Needs what test/lab/rdma-vm names, and ibverbs-utils. Each guest has one core, and two run at a time.
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { describe, test } from 'vitest';

const SECONDS = 1200;

async function inGuest(...command) {
  const env = { ...process.env, RDMA_VM_TIMEOUT: SECONDS, RDMA_VM_MEM: '3G' };
  try {
    return (await promisify(execFile)(fileURLToPath(new URL('rdma-vm', import.meta.url)), command, { env })).stdout;
  } catch (error) {
    throw new Error(error.stdout.slice(-2000), { cause: error });
  }
}

describe.concurrent('in a guest with soft-RoCE and SCTP', { timeout: 1100 * SECONDS }, () => {
  for (const device of ['verbs-ud', 'verbs', 'sctp']) {
    const tags = device === 'verbs' ? [] : ['thorough'];
    test(`${device} passes the conformance suite and a stress run`, { tags }, async ({ expect }) => {
      const output = await inGuest('test/guest/exercise', device);
      const count = (what) => Number(new RegExp(`^${what} (\\d+)$`, 'm').exec(output)[1]);
      expect(output).toMatch(/Tests +\d\d passed/);
      expect(output).toMatch(/^Passed: \d+ operations/m);
      // The suite moves hundreds of MiB, which the handshakes' sockets cannot have carried.
      expect(count('tcp segments')).toBeLessThan(5000);
      if (device === 'sctp')
        for (let stream = 0; stream < 8; stream++) expect(count(`stream ${stream} packets`)).toBeGreaterThan(100);
      for (const adapter of ['rxe0', 'rxe1']) expect(count(`${adapter} packets`) > 20_000).toBe(device !== 'sctp');
    });
  }

  test('verbs meets other programs, failures and limits', async ({ expect }) => {
    const vitest = [
      process.execPath,
      'node_modules/vitest/vitest.mjs',
      'run',
      '--project=guest',
      '--no-isolate',
      '--maxWorkers=1',
    ];
    expect(await inGuest('env', 'NO_COLOR=1', ...vitest)).toMatch(/Tests +\d\d passed/);
  });
});
