// Uses the package from a runtime that vitest cannot run on: `exercise.js COMMAND...` starts that runtime as a listener,
// a client and a rank, each against this Node. It prints what has worked, and what the runtime calls unsupported.
import assert from 'node:assert/strict';
import { execSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, existsSync, openSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createEngine } from 'shardwire';
import { until } from '../support/tools.js';
import { ask, reduce, serve } from './side.js';

const [command, ...args] = process.argv.slice(2);

/** Gives the side's report, and its exit. It talks through files, since Windows' Node cannot use wine's pipes. */
function startSide(role, options, more) {
  writeFileSync('order.json', JSON.stringify({ role, options, ...more }));
  rmSync('report.json', { force: true });
  const log = openSync('side.log', 'w');
  const stdio = ['ignore', log, log];
  const child = spawn(command, [...args, 'test/platforms/side.js', 'order.json'], { stdio, timeout: 120_000 });
  closeSync(log);
  const exited = once(child, 'close').then((how) => assert.deepEqual(how, [0, null], readFileSync('side.log', 'utf8')));
  const report = until(() => existsSync('report.json')).then(() => JSON.parse(readFileSync('report.json', 'utf8')));
  return { report, exited };
}

const ROLES = {
  async listener(engine, options) {
    const side = startSide('listener', options);
    const { address, unsupported } = await side.report;
    if (!unsupported) await ask(engine, address);
    return side;
  },
  async client(engine, options) {
    const { address } = await serve(engine);
    return startSide('client', options, { address });
  },
  async rank(engine, options) {
    const listener = await engine.listen({}, () => {});
    await listener.close();
    const variables = { WORLD_SIZE: '2', MASTER_ADDR: '127.0.0.1', SHARDWIRE_PORT: String(listener.port) };
    const own = reduce(engine, { ...variables, RANK: '0' });
    own.catch(() => {});
    const side = startSide('rank', options, { variables: { ...variables, RANK: '1' } });
    if (!(await side.report).unsupported) await own;
    return side;
  },
};

const subject = '-subj /CN=test -addext subjectAltName=IP:127.0.0.1';
execSync(`openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem ${subject}`, { stdio: 'ignore' });
const [key, cert] = ['key.pem', 'cert.pem'].map((file) => readFileSync(file, 'utf8'));
const tls = { key, cert, ca: cert };
const CREDENTIALS = { 'no secret': {}, secret: { secret: 'a secret for both runtimes' }, certificates: { tls } };
for (const [name, options] of Object.entries(CREDENTIALS)) {
  for (const [role, run] of Object.entries(ROLES)) {
    const engine = await createEngine(options);
    const { report, exited } = await run(engine, options);
    await exited;
    console.log(`${name}, as a ${role}: ${(await report).unsupported ?? 'works'}`);
    await engine.close();
  }
}
