// Groups of real processes, started by variables alone.
import { once } from 'node:events';
import { createServer } from 'node:net';
import { afterAll, beforeAll, expect, onTestFinished } from 'vitest';
import { Peer } from './peer.js';

/** One below the kernel's range for clients, so that nothing takes it before rank 0 does. */
export async function freePort() {
  for (;;) {
    const server = createServer().listen(10_000 + Math.floor(Math.random() * 20_000));
    if (await once(server, 'listening').catch(() => false)) {
      const { port } = server.address();
      await once(server.close(), 'close');
      return port;
    }
  }
}

export async function variablesFor(size, more = {}) {
  const common = { WORLD_SIZE: size, MASTER_ADDR: '127.0.0.1', SHARDWIRE_PORT: await freePort(), ...more };
  return Array.from({ length: size }, (_, RANK) => ({ RANK, ...common }));
}

/** Leaves `engine` and `group` in the context. */
export async function join(context, { variables, engineOptions, timeoutMs }) {
  const { joinGroup } = await context.load('shardwire');
  context.engine ??= await context.createEngine(engineOptions);
  Object.assign(process.env, variables);
  const joining = joinGroup(context.engine, { timeoutMs });
  for (const name of Object.keys(variables)) Reflect.deleteProperty(process.env, name);
  context.group = await joining;
  return [context.group.rank, context.group.size];
}

/** Processes that can be one group after another. */
export class Job {
  constructor(size, prefixOf = () => []) {
    this.ranks = Array.from({ length: size }, (_, rank) => new Peer(prefixOf(rank)));
  }

  async join(more, engineOptions) {
    const variables = await variablesFor(this.ranks.length, more);
    await Promise.all(this.ranks.map((peer, rank) => peer.run(join, { variables: variables[rank], engineOptions })));
    return this;
  }

  /** The same processes, but fewer. */
  first(size, from = 0) {
    return Object.assign(new Job(0), { ranks: this.ranks.slice(from, from + size) });
  }

  run(action, argument) {
    return Promise.all(this.ranks.map((peer) => peer.run(action, argument)));
  }

  /** Each rank's error, or else its result. */
  failures(action, argument) {
    return Promise.all(this.ranks.map((peer) => peer.run(action, argument).catch((error) => error)));
  }

  kill() {
    return Promise.all(this.ranks.map((peer) => peer.kill()));
  }
}

/** For one test. */
export function startJob(size, prefixOf) {
  const job = new Job(size, prefixOf);
  onTestFinished(() => job.kill());
  return job;
}

/** Shares processes among a file's tests. The result gives a test some of them, and checks that they leave nothing. */
export function shareJob(maxRanks) {
  let all;
  beforeAll(() => void (all = new Job(maxRanks)));
  afterAll(() => all.kill());
  return (size) => {
    const job = all.first(size);
    onTestFinished(() =>
      job.run(async (context) => {
        await context.group?.[Symbol.asyncDispose]();
        context.group = undefined;
        context.state = {};
        const isClean = ({ connections, fragmentsInUse }) => connections + fragmentsInUse === 0;
        const hasSockets = () => process.getActiveResourcesInfo().some((name) => name.startsWith('TCP'));
        await context.until(() => (!context.engine || isClean(context.engine.stats())) && !hasSockets());
      }),
    );
    return job;
  };
}

/** Errors cross from a peer as plain objects. */
export function expectFailures(errors, code, message, rank) {
  for (const error of errors) {
    expect(error).toMatchObject({ code, message: expect.stringMatching(message) });
    if (rank !== undefined) expect(error.rank).toBe(rank);
  }
}
