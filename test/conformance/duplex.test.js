import { once } from 'node:events';
import { connect as connectHttp2 } from 'node:http2';
import { Readable } from 'node:stream';
import { buffer, text } from 'node:stream/consumers';
import { finished, pipeline } from 'node:stream/promises';
import { describe, expect, test } from 'vitest';
import { SETUPS, sharePair, startPair, withCode } from '../support/peer.js';
import { isPattern, KiB, MiB, pattern, sendUntilStalled } from '../support/tools.js';

describe.each(SETUPS)('toDuplex over $device, progress $progress', (setup) => {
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
      const size = index * 50 * KiB;
      const request = session.request({ ':method': 'POST', ':path': `/${index}` }).end(pattern(size, index));
      const [[headers], body] = await Promise.all([once(request, 'response'), buffer(request)]);
      return [headers['x-path'], isPattern(body, size, index)];
    });
    expect(await Promise.all(requests)).toEqual(requests.map((_, index) => [`/${index}`, true]));
    session.close();
    await once(session, 'close');
    await connection.close();
  });

  test('a pipeline comes back whole, in chunks of any size whatever the message limit', async () => {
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
  });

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
