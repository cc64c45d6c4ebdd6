// @module-tag slow
import { describe, test } from 'vitest';
import { Peer, runProgram } from '../support/peer.js';

/** Each runs in a program of its own, so that they can wait side by side. */
describe.concurrent('by default', () => {
  const expectTimeout = (expect, { status, stdout, stderr }, code, deadlineMs, earlyMs = 50) => {
    expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
    const outcome = JSON.parse(stdout);
    expect(outcome).toMatchObject({ code, message: expect.stringContaining(` ${deadlineMs} ms`) });
    expect(outcome.tookMs).toBeGreaterThan(deadlineMs - earlyMs);
    expect(outcome.tookMs).toBeLessThan(deadlineMs + 3000);
  };

  test('connect gives up after 10 s', async ({ expect }) => {
    const program = async ({ createEngine }) => {
      const engine = await createEngine();
      const { address } = await engine.listen({ decide: () => new Promise(() => {}) }, () => {});
      const start = performance.now();
      const { code, message } = await engine.connect(address).catch((error) => error);
      console.log(JSON.stringify({ code, message, tookMs: performance.now() - start }));
      await engine.close();
    };
    expectTimeout(expect, await runProgram(program), 'ERR_TIMEOUT', 10_000);
  });

  test.for(['connection', 'engine'])('closing the %s gives up after 30 s', async (what, { expect }) => {
    const program = async ({ createEngine, pattern }, what) => {
      const [engine, deaf] = await Promise.all([createEngine(), createEngine()]);
      const connection = await engine.connect((await deaf.listen({}, () => {})).address);
      connection.stream().send(pattern(40e6));
      const start = performance.now();
      const { code, message } = await { connection, engine }[what].close().catch((error) => error);
      console.log(JSON.stringify({ code, message, tookMs: performance.now() - start }));
      await deaf[Symbol.asyncDispose]();
    };
    expectTimeout(expect, await runProgram(program, what), 'ERR_TIMEOUT', 30_000);
  });

  test('a silent peer is lost after 10 s', async ({ expect, onTestFinished }) => {
    const peer = new Peer();
    onTestFinished(() => peer.kill());
    await peer.listen();
    const program = async ({ createEngine }, { address, pid }) => {
      const connection = await (await createEngine()).connect(address);
      connection.stream().send('last');
      await connection.stream().flush();
      process.kill(pid, 'SIGSTOP');
      const start = performance.now();
      const { code, message } = await connection.closed;
      console.log(JSON.stringify({ code, message, tookMs: performance.now() - start }));
    };
    const run = await runProgram(program, { address: peer.address, pid: peer.child.pid });
    expectTimeout(expect, run, 'ERR_PEER_LOST', 10_000, 3000);
  });

  test('a stream copies 256 MiB beyond one message, and then fails', async ({ expect }) => {
    const program = async ({ createEngine, pattern, MiB }) => {
      const engine = await createEngine();
      const stream = (await engine.connect((await engine.listen({}, () => {})).address)).stream();
      const message = pattern(MiB);
      let max = 0;
      for (let count = 0; count < 300; count++) {
        stream.send(message);
        max = Math.max(max, stream.queuedBytes);
      }
      console.log(Math.ceil(max / MiB), await stream.drain({ timeoutMs: 0 }).catch(({ code }) => code));
      await engine[Symbol.asyncDispose]();
    };
    expect(await runProgram(program)).toEqual({ status: 0, stdout: '257 ERR_QUEUE_FULL', stderr: '' });
  });
});
