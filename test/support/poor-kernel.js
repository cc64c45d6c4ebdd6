// Builds poor-kernel.cc, and tells a process that runs under it which system calls are to fail.
import { execFileSync } from 'node:child_process';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { constants, tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { afterAll, beforeAll } from 'vitest';

const CALLS = ['none', 'send', 'receive', 'lowerMark', 'setTimer'];
const ORDER_WORDS = 6;

/** For one suite. `prefix` gives the command to start a process under. */
export function usePoorKernel() {
  let folder;
  const file = (name) => join(folder, name);
  const write = (...words) => writeFileSync(file('order'), Int32Array.from(words), { flag: 'r+' });
  beforeAll(() => {
    folder = mkdtempSync(join(tmpdir(), 'shardwire-'));
    const source = fileURLToPath(new URL('poor-kernel.cc', import.meta.url));
    execFileSync('g++', ['-shared', '-fPIC', '-o', file('shim.so'), source, '-ldl']);
    writeFileSync(file('order'), new Int32Array(ORDER_WORDS));
  });
  afterAll(() => rmSync(folder, { recursive: true }));
  return {
    prefix: (...variables) => ['env', `LD_PRELOAD=${file('shim.so')}`, `ORDER=${file('order')}`, ...variables],
    /** Fails the next such call and every `period`th after it, `limit` times in all. */
    fail(call, errno, { period = 1, limit = 2 ** 30 } = {}) {
      // The call is named last, as the process reads the order meanwhile.
      write(0, constants.errno[errno], period, limit, 0, 0);
      write(CALLS.indexOf(call));
    },
    mend: () => write(0),
    strikes: () => readFileSync(file('order')).readInt32LE(4 * (ORDER_WORDS - 1)),
  };
}
