import { execFile, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { createEngine } from 'shardwire';
import { afterAll, beforeAll, expect, onTestFinished } from 'vitest';
import { NODE, nodeFlagsFor } from './addon.js';
import { until } from './tools.js';

export const DEVICES = ['shm', 'tcp'];
/** Set to run the suite between two RDMA adapters. */
const { OWN_ADAPTER, PEER_ADAPTER } = process.env;
/** Set in the QEMU guest, where all takes some fifty times as long. */
export const IS_EMULATED = process.env.EMULATED !== undefined;
export const scaled = (count) => (IS_EMULATED ? count / 25 : count);
export const ifEmulated = (emulated, amount) => (IS_EMULATED ? emulated : amount);
const WAYS = {
  auto: { progress: 'auto' },
  worker: { progress: 'worker' },
  shared: { shared: true },
  rails: { rails: 2 },
  encrypted: { secret: 'a secret for the conformance suite' },
};
const QUICK = ['shm auto', 'tcp auto'];

/**
 * The setups that the conformance suite runs on: a few, or those that SETUPS lists ("tcp worker,shm shared"). In the
 * way `shared`, both sides call `share` on each connection at once, so that all of it goes through their hubs. In the
 * way `rails` there are two over loopback. With SHARDWIRE_SECRET set, every way is encrypted.
 */
export const SETUPS = (process.env.SETUPS?.split(',') ?? QUICK).map((name) => {
  const [device, way] = name.split(' ');
  const label = OWN_ADAPTER ? `${device}:${OWN_ADAPTER}` : device;
  const devices = way === 'rails' ? [`${device}:lo`, `${device}:lo`] : [label];
  return { device, way, options: { devices, ...WAYS[way] } };
});

/** `shared` is the suite's own key, which an engine would refuse. */
export const withoutShared = (options = {}) =>
  Object.fromEntries(Object.entries(options).filter(([key]) => key !== 'shared'));

/** Set to run the suite between two hosts: a command that starts a process on the other, and both addresses. */
export const { PEER_PREFIX, PEER_HOST, OWN_HOST } = process.env;
/** Set to a folder to listen on Unix sockets in it. */
const { PEER_FOLDER } = process.env;
export const listenOptionsFor = (host) => (PEER_FOLDER ? { path: join(PEER_FOLDER, randomUUID()) } : { host });

/** Another process. A function given to `run` is sent as text, so it may use only its two arguments. */
export class Peer {
  #calls = new Map();
  #lastId = 0;

  /** `prefix` is a command to start Node under. */
  constructor(prefix = PEER_PREFIX?.split(' ') ?? [], flags = nodeFlagsFor('peer')) {
    const script = fileURLToPath(new URL('peer-process.js', import.meta.url));
    const [command, ...args] = [...prefix, NODE, '--expose-gc', ...flags, script];
    this.child = spawn(command, args, { stdio: ['ignore', 'inherit', 'inherit', 'ipc'], serialization: 'advanced' });
    this.exited = once(this.child, 'exit');
    this.child.on('message', ({ id, result, error }) => {
      const { resolve, reject } = this.#calls.get(id);
      if (error) reject(Object.assign(new Error(), error));
      else resolve(result);
    });
    this.exited.then(([code, signal]) => {
      for (const { reject } of this.#calls.values()) reject(new Error(`The peer exited with ${signal ?? code}.`));
    });
  }

  run(action, argument) {
    this.child.send({ id: ++this.#lastId, source: action.toString(), argument });
    return new Promise((resolve, reject) => this.#calls.set(this.#lastId, { resolve, reject }));
  }

  /** Its context then has `engine`, and `connection`, the latest. `state.onConnection` is called with each. */
  async listen(engineOptions, listenOptions = listenOptionsFor(PEER_HOST)) {
    this.shared = engineOptions?.shared;
    if (PEER_ADAPTER)
      engineOptions = {
        ...engineOptions,
        devices: engineOptions.devices.map((label) => label.replace(OWN_ADAPTER, PEER_ADAPTER)),
      };
    this.address = await this.run(
      async (context, [engineOptions, listenOptions]) => {
        const { shared, ...options } = engineOptions ?? {};
        context.engine = await context.createEngine(options);
        const listener = await context.engine.listen(listenOptions, (connection) => {
          if (shared) connection.share();
          context.connection = connection;
          context.state.onConnection?.(connection);
        });
        return listener.address;
      },
      [engineOptions, listenOptions],
    );
    return this;
  }

  /** Resolves when both sides have the connection. */
  async connectFrom(engine, options) {
    await this.run((context) => void (context.connection = undefined));
    const connection = await engine.connect(this.address, options);
    if (this.shared) connection.share();
    await this.run((context) => context.until(() => context.connection));
    return connection;
  }

  async kill() {
    this.child.kill('SIGKILL');
    await this.exited;
  }
}

/** For one test. */
export function startPeer(prefix, flags) {
  const peer = new Peer(prefix, flags);
  onTestFinished(() => peer.kill());
  return peer;
}

/** For one test, which must leave no fragment behind. */
export async function startEngine(options) {
  const engine = await createEngine(withoutShared(options));
  onTestFinished(() => closeAndCheck(engine));
  return engine;
}

async function closeAndCheck(engine) {
  await engine.close({ timeoutMs: 0 }).catch(() => {});
  expect(engine.stats()).toMatchObject({ connections: 0, fragmentsInUse: 0, shards: [] });
}

/** A peer and an engine for one test alone, connected. */
export async function startPair(options, peerOptions = options) {
  const [peer, engine] = await Promise.all([startPeer().listen(peerOptions), startEngine(options)]);
  return { peer, engine, connection: await peer.connectFrom(engine) };
}

/** Both ends of a connection, in one engine for one test. */
export async function selfConnected(options, where = {}) {
  const engine = await startEngine(options);
  let far;
  const near = await engine.connect((await engine.listen(where, (connection) => (far = connection))).address);
  await until(() => far);
  return { engine, near, far };
}

const lastingPairs = new Map();

/** Shares a peer and an engine among a suite's tests. The result gives a test a connection of its own. */
export function sharePair({ device, options }) {
  let peer, engine;
  beforeAll(async () => {
    // In the guest all files run in one process, and a pair lasts as long as that.
    [peer, engine] =
      lastingPairs.get(device) ??
      (await Promise.all([new Peer().listen(options), createEngine(withoutShared(options))]));
    if (IS_EMULATED) lastingPairs.set(device, [peer, engine]);
  });
  afterAll(async () => {
    if (IS_EMULATED) return;
    await peer.kill();
    await closeAndCheck(engine);
  });
  return async (onConnection = () => {}) => {
    await peer.run((context, source) => {
      context.state = {
        onConnection(connection) {
          // `context.connection` is the latest, and the test may make another.
          context.state.firstConnection ??= connection;
          (0, eval)(`(${source})`)(context, connection);
        },
      };
    }, onConnection.toString());
    const connection = await peer.connectFrom(engine);
    expect(connection.device).toBe(device);
    const isEncrypted = device !== 'shm' && (options.secret ?? process.env.SHARDWIRE_SECRET) !== undefined;
    expect(connection.cipher).toBe(isEncrypted ? 'aes-128-gcm' : undefined);
    onTestFinished(async () => {
      connection.destroy();
      await connection.closed;
      expect(engine.stats().fragmentsInUse).toBe(0);
      const peerFragments = await peer.run(async ({ engine, state, connection }) => {
        await Promise.all([state.firstConnection.closed, connection.closed]);
        return engine.stats().fragmentsInUse;
      });
      expect(peerFragments).toBe(0);
    });
    return { peer, engine, connection };
  };
}

/** Runs a function as a program of its own, which has to exit by itself. */
export function runProgram(program, argument, { prefix = [], env, timeoutMs = 50_000 } = {}) {
  const source = `
    import { createEngine } from 'shardwire';
    import * as tools from '${new URL('tools.js', import.meta.url)}';
    import { startThread } from '${new URL('thread.js', import.meta.url)}';
    const context = { ...tools, createEngine, startThread, load: (name) => import(name) };
    await (${program})(context, ${JSON.stringify(argument)});`;
  const [command, ...args] = [
    ...prefix,
    NODE,
    '--expose-gc',
    ...nodeFlagsFor('own'),
    '--input-type=module',
    '-e',
    source,
  ];
  return new Promise((resolve) => {
    execFile(command, args, { timeout: timeoutMs, env: { ...process.env, ...env } }, (error, stdout, stderr) =>
      resolve({ status: error ? (error.signal ?? error.code) : 0, stdout: stdout.trim(), stderr }),
    );
  });
}

/** Resolves with what it printed, if it passed. */
export async function runStress(...args) {
  const script = fileURLToPath(new URL('../stress/main.js', import.meta.url));
  return (await promisify(execFile)(process.execPath, [script, ...args])).stdout;
}

/** A file that one side makes to let the other out of a blocked event loop. */
export function signalFile() {
  const folder = mkdtempSync(join(tmpdir(), 'shardwire-'));
  onTestFinished(() => rmSync(folder, { recursive: true }));
  return join(folder, 'signal');
}

export const bytesSentBy = (connection) => connection.stats().links.reduce((sum, link) => sum + link.bytesSent, 0);

export const withCode = (code, message = /./) =>
  expect.objectContaining({ name: 'ShardwireError', code, message: expect.stringMatching(message) });
