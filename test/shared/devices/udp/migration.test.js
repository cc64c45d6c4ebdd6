// @module-tag slow
import { expect, test } from 'vitest';
import { bindUdp, startMiddlebox, startNat } from '../../../support/middlebox.js';
import { startEngine, withCode } from '../../../support/peer.js';
import { echo, first, isPattern, MiB, pattern, until } from '../../../support/tools.js';

const UDP = { devices: ['udp'], peerTimeoutMs: 3_600_000 };
const HEADER_BYTES = 24;
const [CHALLENGE, RESPONSE, FIN] = [64, 128, 256];
const flagsOf = (datagram) => datagram.readUInt32LE(12);
const withFlags = (flags) => (datagram) => flagsOf(datagram) === flags;

async function connectThroughNat(options = UDP) {
  const [server, client] = [await startEngine(options), await startEngine(options)];
  const accepted = [];
  const listener = await server.listen({}, (connection) => (accepted.push(connection), echo(connection.stream())));
  const nat = await startMiddlebox(listener.address);
  const connection = await client.connect(nat.address);
  const expectEcho = async (length = 100) => {
    connection.stream().send(pattern(length));
    expect(isPattern(await first(connection.stream()), length)).toBe(true);
  };
  await expectEcho();

  /** Another socket, whose `send` resolves when the listener has dropped the datagram. */
  async function startStranger() {
    const socket = await bindUdp();
    const replies = [];
    socket.on('message', (reply) => replies.push(reply));
    const send = async (datagram) => {
      const before = server.stats().drops.wrongToken;
      socket.send(datagram, listener.port, listener.host);
      await until(() => server.stats().drops.wrongToken > before);
    };
    return { replies, send };
  }
  return { ...nat, server, listener, connection, far: accepted[0], expectEcho, startStranger };
}

test('a link follows its peer to another port and another address, in mid-message', async () => {
  const { rebind, toListener, expectEcho, connection } = await connectThroughNat();
  for (const host of ['127.0.0.1', '127.0.0.2', '127.0.0.1']) {
    const before = toListener.seen.length;
    const echoed = expectEcho(2 * MiB);
    await until(() => toListener.seen.length > before);
    await rebind(host);
    await echoed;
    await expectEcho();
  }
  expect(toListener.seen.filter(withFlags(RESPONSE)).length).toBeGreaterThanOrEqual(3);
  await connection.close();
});

test('it does so although the first Challenge and the first Response are lost', async () => {
  const { rebind, toListener, toConnector, expectEcho } = await connectThroughNat();
  for (const [way, flags] of [
    [toConnector, CHALLENGE],
    [toListener, RESPONSE],
  ])
    way.edit = (datagram) => (datagram === way.seen.find(withFlags(flags)) ? [] : [datagram]);
  await rebind();
  await expectEcho();
  expect(toConnector.seen.filter(withFlags(CHALLENGE)).length).toBeGreaterThanOrEqual(3);
});

test('a connector that only listens is found again by its heartbeat', async () => {
  const { rebind, connection, far } = await connectThroughNat({ ...UDP, peerTimeoutMs: 2000 });
  await rebind();
  far.stream(1).send('news');
  expect(String(await first(connection.stream(1)))).toBe('news');
});

test('each rail follows by itself', async () => {
  const options = { ...UDP, devices: ['udp:lo', 'udp:lo'], rails: 2 };
  const listener = await (await startEngine(options)).listen({}, (connection) => echo(connection.stream()));
  const nat = await startNat(listener.address);
  const connection = await (await startEngine(options)).connect(nat.address);
  const links = () => connection.stats().links;
  await until(() => links().filter(({ up }) => up).length === 2);
  nat.forget();
  connection.stream().send(pattern(2 * MiB));
  expect(isPattern(await first(connection.stream()), 2 * MiB)).toBe(true);
  await until(() => links().every(({ up }) => up));
  expect(links().map(({ lastFailure }) => lastFailure)).toEqual([undefined, undefined]);
  await connection.close();
});

test('a link is followed by the next listener on its port', async () => {
  const { rebind, server, listener, expectEcho } = await connectThroughNat();
  await listener.close();
  await server.listen({ port: listener.port }, () => expect.unreachable('Nobody connects.'));
  await rebind();
  await expectEcho();
});

test('whoever replays datagrams gets only Challenges, no larger than those, and cannot answer them', async () => {
  const { rebind, toListener, toConnector, expectEcho, startStranger } = await connectThroughNat();
  await rebind();
  await expectEcho();
  const stranger = await startStranger();
  const recorded = [...toListener.seen];
  for (const datagram of recorded) await stranger.send(datagram);
  await until(() => stranger.replies.length > 0);

  // Its nonce with no proof, and with the proof of the last real Response.
  const [challenge] = stranger.replies;
  const forged = Buffer.from(recorded.findLast(withFlags(RESPONSE)));
  challenge.copy(forged, 16, 16, HEADER_BYTES);
  await stranger.send(forged);
  await stranger.send(Buffer.from(forged).fill(0, HEADER_BYTES));
  await stranger.send(challenge);

  const challenges = toConnector.seen.filter(withFlags(CHALLENGE)).length;
  await expectEcho(100_000);
  expect(toConnector.seen.filter(withFlags(CHALLENGE))).toHaveLength(challenges);
  expect(stranger.replies.length).toBeLessThan(recorded.length);
  for (const reply of stranger.replies) expect([flagsOf(reply), reply.length]).toEqual([CHALLENGE, HEADER_BYTES]);
});

test('a true Response counts only from the address that was challenged, and only once', async () => {
  const { rebind, server, listener, toListener, expectEcho, startStranger } = await connectThroughNat();
  const stranger = await startStranger();
  toListener.edit = (datagram) => (flagsOf(datagram) === RESPONSE ? [] : [datagram]);
  await rebind();
  const echoed = expectEcho();
  await until(() => toListener.seen.some(withFlags(RESPONSE)));
  const [response, earlierSocket] = [toListener.seen.find(withFlags(RESPONSE)), toListener.socket];
  await stranger.send(response);
  toListener.edit = (datagram) => [datagram];
  await echoed;

  await rebind();
  await expectEcho();
  const before = server.stats().drops.wrongToken;
  earlierSocket.send(response, listener.port, listener.host);
  await until(() => server.stats().drops.wrongToken > before);
  await expectEcho();
  expect(stranger.replies).toEqual([]);
});

test('a Fin without the proof is dropped', async () => {
  const { rebind, server, toListener, expectEcho } = await connectThroughNat();
  await rebind();
  await expectEcho();
  const fin = Buffer.from(toListener.seen.find(withFlags(RESPONSE)));
  fin.writeUInt32LE(FIN, 12);
  const before = server.stats().drops.malformed;
  await toListener.inject(fin.fill(0, 16, HEADER_BYTES));
  await until(() => server.stats().drops.malformed > before);
  await expectEcho();
});

test.each(['close', 'destroy'])(
  'a link that has moved outlives its control socket, and its %s is noticed',
  async (ending) => {
    const { rebind, resetControlSockets, expectEcho, connection, far } = await connectThroughNat();
    await rebind();
    await expectEcho();
    resetControlSockets();
    await expectEcho(100_000);
    await connection[ending]();
    expect(await far.closed).toEqual(ending === 'close' ? undefined : withCode('ERR_PEER_LOST', /hung up/));
  },
);
