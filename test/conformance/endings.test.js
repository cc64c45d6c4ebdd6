import { once } from 'node:events';
import { Writable } from 'node:stream';
import { finished, pipeline } from 'node:stream/promises';
import { describe, expect, test } from 'vitest';
import { SETUPS, sharePair, startEngine, startPair, withCode } from '../support/peer.js';
import { collect, MiB, outcomeOf, pattern, until } from '../support/tools.js';

const nextStream = (connection) => new Promise((resolve) => connection.onStream(resolve));
const aborted = async ({ signal }) => (signal.aborted || (await once(signal, 'abort')), signal.reason);

describe.each(SETUPS)('endings over $device, $way', (setup) => {
  const connect = sharePair(setup);

  test.each([
    ['closes', [undefined, undefined, undefined, 'ERR_CLOSED', 'ERR_CLOSED'], undefined],
    ['disposes', [undefined, 'ERR_CLOSED', 'ERR_CLOSED', 'ERR_CLOSED', 'ERR_CLOSED'], 'ERR_CLOSED'],
    ['does nothing', [undefined, 'ERR_CLOSED', 'ERR_CLOSED', 'ERR_CLOSED', 'ERR_CLOSED'], 'ERR_CLOSED'],
  ])(
    'each kind of stream ends as it should, after its messages, when the sender %s',
    async (how, codes, unusedCode) => {
      const { peer, connection } = await connect();
      const answer = connection.openStream();
      await peer.run(async ({ connection }) => {
        const answer = await new Promise((resolve) => connection.onStream(resolve));
        for (const stream of [connection.stream(1), connection.stream(2), connection.openStream(), answer])
          stream.send('sent');
        connection.stream(1).end();
        const duplex = connection
          .stream(3)
          .toDuplex()
          .on('error', () => {});
        await new Promise((resolve) => duplex.write('sent', resolve));
      });
      const streams = [
        connection.stream(1),
        connection.stream(2),
        await nextStream(connection),
        answer,
        connection.stream(3),
      ];
      if (how === 'does nothing') await connection.close();
      else await peer.run(({ connection }, how) => connection[how === 'closes' ? 'close' : Symbol.asyncDispose](), how);
      expect(await connection.closed).toBeUndefined();
      expect(await Promise.all(streams.map(outcomeOf))).toEqual(codes.map((code) => ['sent', code]));
      expect(await outcomeOf(connection.stream(9))).toEqual([unusedCode]);
      expect(streams.slice(0, 2).map(({ signal }) => signal.reason?.code)).toEqual(codes.slice(0, 2));
    },
  );

  test("while the peer's close is under way, end and close still finish streams, unless a message was refused", async () => {
    const { peer, connection } = await connect();
    // Nobody reads it yet, so this side's Close cannot leave.
    connection.stream(0).send(pattern(12 * MiB));
    const [ended, closed, refused, refusedAndClosed] = [1, 2, 3, 4].map((id) => connection.stream(id));
    for (const stream of [ended, closed, refused, refusedAndClosed]) stream.send('sent');
    const closing = peer.run(({ connection }) => connection.close());
    await Promise.all([ended.ended, refused.ended, refusedAndClosed.ended]);
    expect(await connection.stream(5).ended).toBeUndefined();
    expect(refused.send('refused')).toBe(false);
    await expect(refusedAndClosed.write('refused')).rejects.toEqual(withCode('ERR_CLOSED'));
    for (const stream of [ended, refused]) stream.end();
    expect(await peer.run(({ connection, outcomeOf }) => outcomeOf(connection.stream(1)))).toEqual(['sent', undefined]);

    const closingToo = connection.close();
    const outcomes = await peer.run(({ connection, outcomeOf }) =>
      Promise.all([0, 2, 3, 4].map(async (id) => (await outcomeOf(connection.stream(id))).at(-1))),
    );
    expect(outcomes).toEqual([undefined, undefined, 'ERR_CLOSED', 'ERR_CLOSED']);
    await Promise.all([closing, closingToo]);
  });

  test("an end after this side's close is too late", async () => {
    const { peer, connection } = await connect();
    const answer = connection.openStream();
    await peer.run(async ({ connection }) => {
      const answer = await new Promise((resolve) => connection.onStream(resolve));
      answer.send('half');
      const closing = connection.close();
      answer.end();
      await closing;
    });
    expect(await outcomeOf(answer)).toEqual(['half', 'ERR_CLOSED']);
  });

  test('a flush during a close rejects if the peer then resets the stream', async () => {
    const { peer, connection } = await connect();
    connection.stream().send(pattern(12 * MiB));
    const closing = connection.close();
    const flushed = connection
      .stream()
      .flush()
      .catch((error) => error);
    await peer.run(({ connection }) => connection.stream().destroy());
    expect([await flushed, await closing]).toEqual([withCode('ERR_RESET'), undefined]);
  });

  test('an exchange through a Duplex leaves the signal alone', async () => {
    const { connection } = await connect((_, connection) => {
      connection.stream().onView(() => {});
      connection.stream().end();
    });
    const stream = connection.stream();
    await stream.ended;
    await once(stream.toDuplex().resume().end(pattern(MiB)), 'close');
    await connection.close();
    expect(stream.signal.reason).toBeUndefined();
  });

  test('an upload that the receiver cuts by closing fails on both sides, after all that was written', async () => {
    const { peer, connection } = await connect();
    const uploaded = peer.run(async ({ connection, load, pattern }) => {
      const { pipeline } = await load('node:stream/promises');
      const forever = function* () {
        for (;;) yield pattern(100_000);
      };
      const { code } = await pipeline(forever, connection.stream().toDuplex()).catch((error) => error);
      await connection.closed;
      return { code, byteCount: connection.stats().bytesSent };
    });
    const duplex = connection.stream().toDuplex().end();
    let byteCount = 0;
    let closing;
    const file = new Writable({
      write(chunk, _, done) {
        closing ??= connection.close();
        byteCount += chunk.length;
        done();
      },
    });
    await expect(pipeline(duplex, file)).rejects.toEqual(withCode('ERR_CLOSED'));
    await closing;
    expect(await uploaded).toEqual({ code: 'ERR_CLOSED', byteCount });
  });

  test('a Duplex that has finished writing is quiet until it is read', async () => {
    const { peer, connection } = await connect();
    const duplex = connection.stream().toDuplex();
    await finished(duplex.end('one way'), { readable: false });
    await peer.run(({ connection }) => connection[Symbol.asyncDispose]());
    await connection.stream().ended;
    await connection.closed;
    expect(duplex.destroyed).toBe(false);
    await expect(collect(duplex)).rejects.toEqual(withCode('ERR_CLOSED'));
  });

  test('with a receiver, ended tells of a lost connection after the last message', async () => {
    const { peer, connection } = await connect();
    const stream = connection.stream();
    const seen = [];
    stream.pause();
    stream.onMessage((message) => seen.push(String(message)));
    const ended = stream.ended.then(({ code }) => seen.push(code));
    await peer.run(async ({ connection }) => {
      connection.stream().send('whole');
      await connection.stream().flush();
      connection.destroy();
    });
    expect(await aborted(stream)).toEqual(withCode('ERR_PEER_LOST'));
    await connection.closed;
    stream.resume();
    await ended;
    expect(seen).toEqual(['whole', 'ERR_PEER_LOST']);
  });

  test.each([
    ['destroys the stream', 'ERR_RESET'],
    ['closes the connection', 'ERR_CLOSED'],
    ['destroys the connection', 'ERR_PEER_LOST'],
  ])('the signal is aborted when a peer that has ended its request %s', async (how, code) => {
    const { peer, connection } = await connect(({ state }, connection) => {
      state.requests = [connection.openStream(), connection.openStream()];
      for (const request of state.requests) request.end();
    });
    const served = [];
    connection.onStream((stream) => served.push(stream));
    await until(() => served.length === 2);
    const [pending, answered] = served;
    expect([await pending.ended, await answered.ended, pending.signal.aborted]).toEqual([undefined, undefined, false]);
    answered.end();
    await peer.run(async ({ connection, state }, how) => {
      await state.requests[1].ended;
      if (how === 'destroys the stream') state.requests[0].destroy();
      else await (how === 'closes the connection' ? connection.close() : connection.destroy());
    }, how);
    expect(await aborted(pending)).toEqual(withCode(code));
    expect(answered.signal.aborted).toBe(false);
  });
});

describe.each(SETUPS)('what a close answers for over $device, $way', { tags: 'spawns' }, (setup) => {
  const overflow = (stream) => {
    const message = pattern(MiB);
    for (let count = 0; count < 20; count++) stream.send(message);
  };

  test('messages dropped past maxQueuedBytes, unless a call has rejected for them or the stream was destroyed', async () => {
    const { peer, engine, connection } = await startPair({ ...setup.options, maxQueuedBytes: MiB });
    connection.stream().send('whole');
    await connection.stream().flush();
    overflow(connection.stream());
    await expect(connection.close()).rejects.toEqual(withCode('ERR_QUEUE_FULL'));
    const outcome = await peer.run(({ connection, outcomeOf }) => outcomeOf(connection.stream()));
    expect([outcome[0], outcome.at(-1)]).toEqual(['whole', 'ERR_RESET']);

    const told = await peer.connectFrom(engine);
    overflow(told.stream(1));
    await expect(told.stream(1).drain()).rejects.toEqual(withCode('ERR_QUEUE_FULL'));
    overflow(told.stream(2));
    told.stream(2).destroy();
    await told.close();

    const untold = await peer.connectFrom(engine);
    overflow(untold.stream());
    await untold[Symbol.asyncDispose]();
    await expect(engine.close()).rejects.toEqual(withCode('ERR_QUEUE_FULL'));
  });

  test("messages dropped because the peer's side of the stream overflowed", async () => {
    const { peer, connection } = await startPair({ ...setup.options, maxQueuedBytes: MiB });
    connection.stream().send(pattern(12 * MiB));
    await peer.run(({ connection, pattern }) => {
      for (let count = 0; count < 20; count++) connection.stream().send(pattern(2 ** 20));
    });
    await aborted(connection.stream());
    await expect(connection.close()).rejects.toEqual(withCode('ERR_RESET', /queue space/));
  });

  test.each([
    ['left messages behind', 'ERR_PEER_LOST'],
    ['left messages behind, as a call has said', undefined],
    ['had flushed', undefined],
    ['was destroyed here', undefined],
  ])('an engine, for a connection that it initiated, which is gone and %s', async (situation, code) => {
    const { peer, engine, connection } = await startPair(setup.options);
    const stream = connection.stream();
    stream.send(pattern(situation === 'had flushed' ? 100 : 12 * MiB));
    if (situation === 'had flushed') await stream.flush();
    if (situation === 'was destroyed here') connection.destroy();
    else await peer.run(({ connection }) => connection.destroy());
    if (situation !== 'was destroyed here') await connection.closed;
    if (situation.endsWith('said')) await expect(stream.flush()).rejects.toEqual(withCode('ERR_PEER_LOST'));
    expect(await engine.close().catch((error) => error.code)).toBe(code);
  });

  test('an engine, not for an accepted client that went away earlier', async () => {
    const { peer, connection } = await startPair(setup.options);
    await peer.run(({ connection, pattern }) => void connection.stream().send(pattern(12e6)));
    connection.destroy();
    const closing = peer.run(async ({ engine, connection }) => (await connection.closed, engine.close()));
    await expect(closing).resolves.toBeUndefined();
  });

  test('an engine that is disposed of delivers, and finishes no stream', async () => {
    const { peer } = await startPair(setup.options);
    const engine = await startEngine(setup.options);
    (await peer.connectFrom(engine)).stream().send('sent');
    await engine[Symbol.asyncDispose]();
    expect(await peer.run(({ connection, outcomeOf }) => outcomeOf(connection.stream()))).toEqual([
      'sent',
      'ERR_CLOSED',
    ]);
  });
});
