import { once } from 'node:events';
import { connect as connectHttp2 } from 'node:http2';
import { Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { finished, pipeline } from 'node:stream/promises';
import { describe, expect, test } from 'vitest';
import { ifEmulated, SETUPS, sharePair, startPair, withCode } from '../support/peer.js';
import { isPattern, KiB, MiB, pattern, sendUntilStalled } from '../support/tools.js';

describe.each(SETUPS)('toDuplex over $device, $way', (setup) => {
  const connect = sharePair(setup);

  test('node:http2 runs over it', async () => {
    const { peer, connection } = await connect();
    await peer.run(async ({ connection, load }) => {
      const server = (await load('node:http2')).createServer((request, response) => {
        response.setHeader('x-path', request.url);
        request.pipe(response);
      });
      server.emit('connection', connection.stream().toDuplex());
    });
    const session = connectHttp2('http://localhost', { createConnection: () => connection.stream().toDuplex() });
    const requests = Array.from({ length: 20 }, async (_, index) => {
      const size = index * ifEmulated(5, 50) * KiB;
      const request = session.request({ ':method': 'POST', ':path': `/${index}` }).end(pattern(size, index));
      const [[headers], body] = await Promise.all([once(request, 'response'), buffer(request)]);
      return [headers['x-path'], isPattern(body, size, index)];
    });
    expect(await Promise.all(requests)).toEqual(requests.map((_, index) => [`/${index}`, true]));
    session.close();
    await once(session, 'close');
    await connection.close();
  });

  test(
    'a pipeline comes back whole, in chunks of any size whatever the message limit',
    { tags: 'spawns' },
    async () => {
      const { peer, connection } = await startPair({ ...setup.options, maxMessageBytes: 100_000 });
      await peer.run(({ connection }) => {
        const duplex = connection.stream().toDuplex();
        duplex.pipe(duplex);
      });
      const whole = pattern(30 * MiB);
      const cuts = [0, 0, 1, 2, 100_002, 100_010, 20 * MiB, whole.length];
      const chunks = cuts.slice(1).map((end, index) => whole.subarray(cuts[index], end));
      const back = await pipeline(Readable.from(chunks), connection.stream().toDuplex(), buffer);
      expect(isPattern(back, whole.length)).toBe(true);
      await connection.close();
    },
  );

  test('it is half-open, and leaves the connection open', async () => {
    const { peer, connection } = await connect();
    const duplex = connection.stream().toDuplex();
    await peer.run(({ connection }) => {
      for (const part of ['', 'early ', '', 'end']) connection.stream().send(part);
      connection.stream().end();
    });
    expect(await text(duplex.iterator({ destroyOnReturn: false }))).toBe('early end');
    await finished(duplex.end('late'));
    expect(await peer.run(async ({ connection, collect }) => String(await collect(connection.stream())))).toBe('late');
    await connection.stream(1).flush();
  });

  test.each(['this side', 'the peer'])('a close by %s delivers what it had buffered', async (closer) => {
    const { peer, connection } = await connect();
    const duplex = connection.stream().toDuplex();
    const whole = pattern(20 * MiB);
    for (const part of [whole.subarray(0, 4), whole.subarray(4, -4)]) duplex.write(part);
    duplex.end(whole.subarray(-4));
    const closing = closer === 'this side' ? connection.close() : peer.run(({ connection }) => connection.close());
    if (closer === 'the peer') await connection.stream(1).ended;
    const isWhole = await peer.run(async ({ connection, collect, isPattern }) =>
      isPattern(Buffer.concat(await collect(connection.stream())), 20 * 2 ** 20),
    );
    await closing;
    expect(isWhole).toBe(true);
  });

  test('finishing waits for what the stream had queued before', async () => {
    const { peer, connection } = await connect((_, connection) => connection.stream().end());
    await connection.stream().ended;
    connection.stream().send(pattern(20 * MiB));
    const closed = once(connection.stream().toDuplex().resume().end(), 'close');
    expect(await peer.run(({ connection, countPatterns }) => countPatterns(connection.stream(), 20 * 2 ** 20))).toBe(1);
    await closed;
  });

  test('a lost connection is an error after the bytes that had arrived, also on a half-open one', async () => {
    const { peer, connection } = await connect();
    const [cut, halfOpen] = [0, 1].map((id) => connection.stream(id).toDuplex());
    const failures = [cut, halfOpen].map((duplex) => once(duplex, 'error'));
    cut.read(0);
    halfOpen.resume();
    await peer.run(async ({ connection }) => {
      connection.stream(0).send('arrived');
      connection.stream(1).end();
      await connection.stream(1).flush();
      connection.destroy();
    });
    await connection.closed;
    expect(String(cut.read())).toBe('arrived');
    expect(await Promise.all(failures)).toEqual(Array(2).fill([withCode('ERR_PEER_LOST')]));
  });

  test('one that is not read holds the sender back', async () => {
    const { peer, connection } = await connect();
    await peer.run(
      ({ connection }) =>
        void connection
          .stream()
          .toDuplex()
          .on('error', () => {})
          .read(0),
    );
    expect(await sendUntilStalled(connection.stream(), 100 * KiB)).toBeLessThan(320);
  });

  test("destroying it is an error on the peer's", async () => {
    const { peer, connection } = await connect();
    const failure = once(connection.stream().toDuplex(), 'error');
    await peer.run(({ connection }) => void connection.stream().toDuplex().destroy());
    expect(await failure).toEqual([withCode('ERR_RESET')]);
  });
});
