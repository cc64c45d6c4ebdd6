// Seeded random programs on real connections, held to the rules on endings. A seed fixes the steps, not their timing.
import { once } from 'node:events';
import { Worker } from 'node:worker_threads';
import { createEngine } from 'shardwire';
import { afterAll, expect, test } from 'vitest';
import { Actor } from './actor.js';
import { CODES, createLedgerBuffer, openLedger } from './ledger.js';
import { createProgram, MAX_QUEUED_BYTES } from './program.js';
import { violations } from './rules.js';

const { SEED, SEEDS = '120' } = process.env;
const seeds = SEED ? [Number(SEED)] : Array.from({ length: Number(SEEDS) }, (_, index) => index + 1);

const pairs = new Map();
const idleThreads = [];

async function startPair(setup) {
  const [device, rails] = setup.split(' ');
  const devices = rails ? { devices: [`${device}:lo`, `${device}:lo`], rails: 2 } : { devices: [device] };
  const engines = await Promise.all([0, 1].map(() => createEngine({ ...devices, maxQueuedBytes: MAX_QUEUED_BYTES })));
  let onConnection;
  const { address } = await engines[1].listen({}, (connection) => onConnection(connection));
  const connect = () => Promise.all([engines[0].connect(address), new Promise((resolve) => (onConnection = resolve))]);
  return { engines, connect };
}

async function takeThread() {
  if (idleThreads.length > 0) return idleThreads.pop();
  const worker = new Worker(new URL('thread.js', import.meta.url), { execArgv: [] });
  await once(worker, 'message');
  return worker;
}

/** Gives promises of the thread having done its steps, and of its being done with the connection. */
function runThread(worker, connection, task) {
  let onPerformed;
  const performed = new Promise((resolve) => (onPerformed = resolve));
  const settled = new Promise((resolve, reject) => {
    const onMessage = async (news) => {
      if (news === 'kill') await worker.terminate();
      // What its streams still bring must not hold up the peer's close.
      if (news !== 'settled' && task.plan.steps.at(-1).stream === undefined) {
        for (const id of task.plan.numbered) connection.stream(id).onView(() => {});
      }
      onPerformed();
      if (news === 'performed') return;
      worker.off('message', onMessage).off('error', reject);
      if (news === 'settled') idleThreads.push(worker);
      resolve();
    };
    worker.on('message', onMessage).on('error', reject);
  });
  worker.postMessage({ ...task, handle: connection.share() });
  return { performed: Promise.race([performed, settled]), settled };
}

/** Resolves with what came of its `close`, if it called that. */
async function runSide(connection, worker, { main, thread: plan }, ledgerBuffer, side) {
  const ledger = openLedger(ledgerBuffer);
  const actor = new Actor(connection, main, ledger, side);
  connection.onStream((stream) => actor.adopt(stream));
  let thread, closing;
  const closeWith = (close) => () => {
    ledger[side].isClosing = true;
    closing = close();
  };
  await actor.perform(main.steps, {
    share: () => (plan ? (thread = runThread(worker, connection, { plan, ledgerBuffer, side })) : connection.share()),
    awaitThread: () => thread.performed,
    close: closeWith(() =>
      connection.close({ timeoutMs: 20_000 }).then(
        () => 'resolved',
        ({ code }) => code,
      ),
    ),
    dispose: closeWith(() => connection[Symbol.asyncDispose]()),
    destroyConnection: closeWith(() => connection.destroy()),
  });
  await connection.closed;
  await Promise.all([actor.settle(), thread?.settled]);
  return closing;
}

afterAll(async () => {
  await Promise.all(idleThreads.map((worker) => worker.terminate()));
  for (const engine of [...pairs.values()].flatMap(({ engines }) => engines)) {
    await engine[Symbol.asyncDispose]();
    expect(engine.stats()).toMatchObject({ connections: 0, fragmentsInUse: 0 });
  }
});

const seen = new Set();

test.each(seeds)('program %i', async (seed) => {
  const program = createProgram(seed);
  if (!pairs.has(program.setup)) pairs.set(program.setup, await startPair(program.setup));
  const workers = await Promise.all(program.sides.map(({ thread }) => thread && takeThread()));
  const connections = await pairs.get(program.setup).connect();
  const buffer = createLedgerBuffer();
  const closes = await Promise.all(
    program.sides.map((plan, side) => runSide(connections[side], workers[side], plan, buffer, side)),
  );
  const ledger = openLedger(buffer);
  const found = [...violations(program, ledger, closes)];
  expect(found, found.length > 0 ? JSON.stringify({ program, closes, ledger }) : undefined).toEqual([]);
  for (const { streams } of ledger) for (const { ending } of Object.values(streams)) seen.add(CODES[ending]);
});

test.runIf(seeds.length >= 100)('the programs have met every way to end', () => {
  expect([...seen].sort()).toEqual(CODES.toSorted());
});
