// Two engines, and an exchange between them that uses every kind of fragment.
import assert from 'node:assert/strict';
import { createEngine } from 'shardwire';
import { first, pattern, until } from '../support/tools.js';

/** Damage can make both sides wait for each other, which only a deadline ends. */
const DAMAGED_TIMEOUT_MS = 400;
export const TIMEOUT_MS = 60_000;

/** One exchange's deadline. It is short only from the first damage on, so a slow machine still gets that far. */
export class Trial {
  isDamaged = false;
  #ending = new AbortController();
  #timer = setTimeout(() => this.#ending.abort(), TIMEOUT_MS);
  signal = this.#ending.signal;

  noteDamage() {
    if (this.isDamaged) return;
    this.isDamaged = true;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#ending.abort(), DAMAGED_TIMEOUT_MS);
  }

  /** Undefined if nothing was damaged, and then it must have gone well, whatever other connections went through. */
  async outcomeOf(exchange) {
    const outcome = await exchange.then(
      () => 'clean',
      (error) => (error.name === 'AbortError' || (codeOf(error) && this.signal.aborted) ? 'deadline' : error.code),
    );
    clearTimeout(this.#timer);
    if (this.isDamaged) return outcome;
    assert.equal(outcome, 'clean');
    return undefined;
  }
}

/** The code of an error that bad bytes may cause. Any other is thrown on. */
export function codeOf(error) {
  if (error.name === 'ShardwireError' && error.code !== 'ERR_INTERNAL') return error.code;
  throw error;
}

export class Rig {
  #accepted = new Set();

  static async start(options) {
    const rig = new Rig();
    const engineOptions = { maxMessageBytes: 2 ** 24, ...options };
    [rig.client, rig.server] = await Promise.all([createEngine(engineOptions), createEngine(engineOptions)]);
    rig.region = rig.server.allocate(2 ** 16);
    rig.listener = await rig.server.listen({}, (connection) => rig.#serve(connection));
    await rig.checkHealth();
    return rig;
  }

  /** `between` is called after each step. */
  async exchange(connection, random, signal, between = () => {}) {
    signal.addEventListener('abort', () => connection.destroy());
    const [stream, opened, reset] = [connection.stream(1), connection.openStream(), connection.openStream()];
    let remote;
    const steps = [
      () => [0, 1, 64, 1000].map((length) => stream.send(pattern(length))),
      () => opened.write(pattern(random.pick(3000, 20_000, 70_000))),
      () => (reset.send('never read'), reset.destroy()),
      async () => (remote = await connection.openRegion((await first(connection.stream())) ?? Buffer.alloc(0))),
      () => remote.put(8, pattern(random.pick(8, 100, 9000))),
      () => Promise.all([remote.get(0, Buffer.alloc(random.pick(8, 5000))), remote.fetchAdd(0, 1n)]),
      () => (opened.end(), stream.send('last'), stream.flush()),
      () => connection.close(),
    ];
    stream.onView(() => {});
    opened.onMessage(() => {});
    try {
      for (const step of steps) await Promise.all([step(), between()]);
    } finally {
      connection.destroy();
      await connection.closed.then((cause) => cause && codeOf(cause));
    }
  }

  /** Whatever has happened, an honest client is served, and nothing is left over. */
  async checkHealth() {
    const connection = await this.client.connect(this.listener.address);
    const trial = new Trial();
    await trial.outcomeOf(this.exchange(connection, { pick: (choice) => choice }, trial.signal));
    for (const accepted of this.#accepted) accepted.destroy();
    await until(() => [this.client, this.server].every((engine) => engine.stats().connections === 0));
    await until(() => [this.client, this.server].every((engine) => engine.stats().fragmentsInUse === 0));
  }

  #serve(connection) {
    const echo = (stream) => {
      stream.onView((view) => {
        this.onView?.(connection, view);
        stream.send(view);
      });
      stream.ended.then(() => stream.end());
    };
    this.#accepted.add(connection);
    connection.closed.then((cause) => (this.#accepted.delete(connection), cause && codeOf(cause)));
    connection.stream().send(connection.expose(this.region, 'readwrite').key);
    echo(connection.stream(1));
    connection.onStream(echo);
  }
}
