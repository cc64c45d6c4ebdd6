// Uses the package from a runtime that vitest cannot run on: `exercise.js COMMAND...` starts that runtime as a listener,
// a client and a rank, each against this Node. It prints what has worked, and what the runtime calls unsupported.
import assert from 'node:assert/strict';
import { execSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { createInterface } from 'node:readline';
import { createEngine } from 'shardwire';
import { ask, reduce, serve } from './side.js';

const [command, ...args] = process.argv.slice(2);

/** Resolves with the side's first line, and how it has exited. */
function startSide(role, options, more) {
  writeFileSync('order.json', JSON.stringify({ role, options, ...more }));
  const child = spawn(command, [...args, 'test/platforms/side.js', 'order.json'], {
    stdio: ['ignore', 'pipe', 'inherit'],
    timeout: 120_000,
  });
  const exited = once(child, 'close');
  const line = Promise.race([once(createInterface(child.stdout), 'line'), exited.then(() => ['null'])]);
  return { line: line.then(([text]) => JSON.parse(text)), exited };
}

const ROLES = {
  async listener(engine, options) {
    const side = startSide('listener', options);
    const { address, unsupported } = await side.line;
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
    if (!(await side.line).unsupported) await own;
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
    const { line, exited } = await run(engine, options);
    assert.deepEqual(await exited, [0, null]);
    console.log(`${name}, as a ${role}: ${(await line).unsupported ?? 'works'}`);
    await engine.close();
  }
}
