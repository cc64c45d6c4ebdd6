// A tcp link that has brought several small messages in a row is read without asking the poller.
// @module-tag slow
import { describe, expect, test } from 'vitest';
import { startEngine, startPair, withCode } from '../../../support/peer.js';
import { fragment, KIND, RawSocket, record } from '../../../support/raw-peer.js';
import { first, isPattern, MiB, pattern, until } from '../../../support/tools.js';

/** A thread that rests asks the poller, so these hardly ever do. */
const spinUs = 10_000;
const WORD = fragment(KIND.data, 0, record('word'));

/** A peer that has sent enough to be busy-polled, each word in a read of its own. */
async function startBusyPolling(options) {
  const engine = await startEngine(options);
  let connection;
  const { address } = await engine.listen({}, (accepted) => (connection = accepted));
  const raw = await (await RawSocket.connect(address)).handshake();
  await until(() => connection);
  for (let count = 0; count < 10; count++) {
    raw.write(WORD);
    await first(connection.stream());
  }
  return { engine, raw, connection };
}

describe.each(['auto', 'worker'])('with progress %s', (progress) => {
  test.each([
    ['after a fragment', 0],
    ['within a header', 8],
    ['within a payload', 20],
  ])('a busy-polled link that falls silent %s is lost', async (_, byteCount) => {
    const { raw, connection } = await startBusyPolling({ progress, spinUs, peerTimeoutMs: 500 });
    raw.write(WORD.subarray(0, byteCount));
    await expect(first(connection.stream())).rejects.toEqual(withCode('ERR_PEER_LOST', /silent for 500 ms/));
  });

  test('a link is busy-polled without holding an mbuf, and its hang-up is noticed', async () => {
    const { engine, raw, connection } = await startBusyPolling({ progress, spinUs });
    await until(() => engine.stats().fragmentsInUse === 0);
    raw.socket.destroy();
    await expect(first(connection.stream())).rejects.toEqual(withCode('ERR_PEER_LOST'));
  });

  test.each(['shm', 'tcp'])('other %s links are served while one sends without pause', async (device) => {
    const { peer, engine, connection: busy } = await startPair({ devices: [device], progress, spinUs });
    await peer.run(({ connection, echo }) => echo(connection.stream()));
    const other = await peer.connectFrom(engine);
    await peer.run(({ connection, echo }) => echo(connection.stream()));
    let echoes = 0;
    busy.stream().onView(() => (echoes++, busy.stream().send('word')));
    busy.stream().send('word');
    for (const length of [1, 3 * MiB, 100]) {
      const enough = echoes + 20;
      await until(() => echoes >= enough);
      other.stream().send(pattern(length));
      expect(isPattern(await first(other.stream()), length)).toBe(true);
    }
    busy.destroy();
  });
});
