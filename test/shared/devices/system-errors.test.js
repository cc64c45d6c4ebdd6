// One side's system calls fail. KERNEL_DEVICES=sctp runs it on that device instead.
// @module-tag slow
import { createEngine } from 'shardwire';
import { afterAll, afterEach, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { Peer, startEngine } from '../../support/peer.js';
import { usePoorKernel } from '../../support/poor-kernel.js';
import { first, isPattern, MiB, pattern, sleep, until } from '../../support/tools.js';

const kernel = usePoorKernel();
afterEach(() => kernel.mend());

/** Without heartbeats, nothing makes up for a wake-up that is lost. Without spinning, each message needs one. */
const QUIET = { peerTimeoutMs: 3_600_000, spinUs: 0 };
const SIZES = [8, 30_000, MiB, 100];

describe.each(process.env.KERNEL_DEVICES?.split(',') ?? ['tcp', 'shm', 'udp', 'tcp rails'])('over %s', (setup) => {
  const [device, way] = setup.split(' ');
  const options = {
    ...QUIET,
    ...(way ? { devices: [`${device}:lo`, `${device}:lo`], rails: 2 } : { devices: [device] }),
  };
  let peer, engine;
  beforeAll(async () => {
    [peer, engine] = await Promise.all([new Peer(kernel.prefix()).listen(options), createEngine(options)]);
    await peer.run(({ state, echo }) => void (state.onConnection = (connection) => echo(connection.stream())));
  });
  afterAll(() => Promise.all([peer.kill(), engine.close({ timeoutMs: 0 }).catch(() => {})]));

  async function connect(from = engine) {
    const connection = await peer.connectFrom(from);
    onTestFinished(() => connection.destroy());
    if (way) await until(() => connection.stats().links.filter(({ up }) => up).length === 2);
    await expectEchoes(connection, 1);
    return connection;
  }

  /** With a short `peerTimeoutMs` on one side, so that the other cannot give up first. */
  async function connectImpatiently(side) {
    const impatient = { ...options, peerTimeoutMs: 1000 };
    if (side === 'here') return connect(await startEngine(impatient));
    await peer.listen(impatient);
    onTestFinished(() => peer.listen(options));
    return connect();
  }

  async function expectEchoes(connection, count) {
    const stream = connection.stream();
    for (let index = 0; index < count; index++) stream.send(pattern(SIZES[index % SIZES.length], index));
    for (let index = 0; index < count; index++)
      expect(isPattern(await first(stream), SIZES[index % SIZES.length], index)).toBe(true);
  }

  /** Keeps sending until the peer's connection has failed, and returns why. */
  async function causeAtPeer(connection) {
    const timer = setInterval(
      () =>
        connection
          .stream()
          .write('more')
          .catch(() => {}),
      5,
    );
    const cause = await peer.run(async ({ connection }) => {
      const { code, message } = await connection.closed;
      return { code, message };
    });
    clearInterval(timer);
    expect(await connection.closed).toHaveProperty('code', 'ERR_PEER_LOST');
    return cause;
  }

  test.each([
    ['send', 'ENOBUFS'],
    ['send', 'EINTR'],
    ['receive', 'ENOMEM'],
    ['receive', 'EINTR'],
  ])('all arrives when every third %s fails with %s', async (call, errno) => {
    const connection = await connect();
    kernel.fail(call, errno, { period: 3 });
    await expectEchoes(connection, 12);
    while (kernel.strikes() < 3) await expectEchoes(connection, 1);
    await connection.close();
    expect(await peer.run(({ connection }) => connection.closed)).toBeUndefined();
  });

  test.each(['send', 'receive'])('a %s that meets a shortage is tried again with no other event', async (call) => {
    const connection = await connect();
    kernel.fail(call, 'ENOBUFS', { limit: 4 });
    // A shm reader that is still awake needs no bell.
    while (kernel.strikes() < 4) await sleep(5).then(() => expectEchoes(connection, 1));
    await expectEchoes(connection, 4);
  });

  test.each(['send', 'receive'])('any other failure of a %s fails the link, and is named', async (call) => {
    const connection = await connect();
    kernel.fail(call, 'EFAULT');
    expect(await causeAtPeer(connection)).toEqual({
      code: 'ERR_PEER_LOST',
      message: expect.stringMatching(`cannot ${call}: .*EFAULT`),
    });
  });

  if (!way)
    test.each(['send', 'receive'])('a %s shortage that lasts fails the link, after few tries', async (call) => {
      // udp takes a failed send for a lost packet, and goes on until its peer gives up.
      const connection = await connectImpatiently(device === 'udp' ? 'here' : 'there');
      kernel.fail(call, 'ENOBUFS');
      const { code, message } = await causeAtPeer(connection);
      expect(message).toMatch('ENOBUFS');
      if (device !== 'udp') expect(code).toBe('ERR_NO_RESOURCES');
      // Each new message may bring a try of its own. A spin would make hundreds of thousands.
      expect(kernel.strikes()).toBeLessThan(2000);
    });

  if (setup === 'tcp')
    test('small messages arrive although a low-water mark could not be lowered', async () => {
      const connection = await connect();
      kernel.fail('lowerMark', 'ENOMEM', { limit: 3 });
      while (kernel.strikes() < 3) await expectEchoes(connection, 3).then(() => expectEchoes(connection, 1));
      await expectEchoes(connection, 1);
    });

  if (setup === 'udp')
    test('all arrives although the timer cannot be set', async () => {
      const connection = await connect();
      kernel.fail('setTimer', 'ENOMEM', { period: 2 });
      while (kernel.strikes() < 3) await expectEchoes(connection, 4);
      await connection.close();
    });
});
