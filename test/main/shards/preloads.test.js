import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { runProgram } from '../../support/peer.js';

test("what the application preloads stays out of the engine's threads, but for Yarn's resolver", async () => {
  const folder = mkdtempSync(join(tmpdir(), 'shardwire with spaces '));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  const log = join(folder, 'log');
  const [required, imported, flagged, resolver] = ['required.cjs', 'imported.cjs', 'flagged.cjs', '.pnp.cjs'].map(
    (name) => {
      const line = `'${name} ' + require('node:worker_threads').isMainThread + '\\n'`;
      writeFileSync(join(folder, name), `require('node:fs').appendFileSync(${JSON.stringify(log)}, ${line});`);
      return join(folder, name);
    },
  );
  const program = async ({ createEngine }) => {
    const engine = await createEngine({ devices: ['tcp'] });
    await engine.connect((await engine.listen({}, () => {})).address);
    await engine.close();
  };
  const env = { NODE_OPTIONS: `--require "${resolver}" -r "${required}" --import="${imported}" --title=preloads` };
  const prefix = ['sh', '-c', 'node=$1; shift; exec "$node" --require "$0" "$@"', flagged];
  expect(await runProgram(program, undefined, { env, prefix })).toEqual({ status: 0, stdout: '', stderr: '' });
  expect(readFileSync(log, 'utf8').trim().split('\n').sort()).toEqual([
    '.pnp.cjs false',
    '.pnp.cjs true',
    'flagged.cjs true',
    'imported.cjs true',
    'required.cjs true',
  ]);
});
