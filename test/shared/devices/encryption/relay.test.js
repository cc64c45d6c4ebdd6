// What someone on the path can see and do.
// @module-tag slow
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { startRelay } from '../../../fuzz/relay.js';
import { startMiddlebox } from '../../../support/middlebox.js';
import { startEngine, withCode } from '../../../support/peer.js';
import { isTlsRecord, startRecordRelay } from '../../../support/record-relay.js';
import {
  collect,
  countPatterns,
  echo,
  first,
  isPattern,
  MiB,
  outcomeOf,
  pattern,
  until,
} from '../../../support/tools.js';

const secret = 'sixteen bytes ok';
const MARKER = 'plain to see';
/** Without heartbeats, a link that has nothing to do is silent. */
const QUIET = { secret, peerTimeoutMs: 3_600_000 };

async function connectThrough(startBetween, options) {
  const [server, client] = await Promise.all([startEngine(options), startEngine(options)]);
  let accepted;
  const privateData = Buffer.from(MARKER);
  const listener = await server.listen({ decide: () => ({ accept: true, privateData }) }, (each) => (accepted = each));
  const between = await startBetween(listener.address);
  const connection = await client.connect(between.address, { privateData });
  await until(() => accepted);
  return { ...between, server, client, connection, accepted };
}

function changeKeysOften() {
  vi.stubEnv('SHARDWIRE_RECORDS_PER_KEY', '16');
  onTestFinished(() => vi.unstubAllEnvs());
}

const flipped = (bytes, at) =>
  Buffer.from(bytes).fill(
    bytes.at(at) ^ 8,
    (at + bytes.length) % bytes.length,
    ((at + bytes.length) % bytes.length) + 1,
  );

async function sendPatterns(stream, count, length) {
  for (let index = 0; index < count; index++) await stream.write(pattern(length, index));
  stream.end();
}

describe.each([
  ['tcp', { devices: ['tcp'] }],
  ['udp', { devices: ['udp'] }],
  ['tcp rails', { devices: ['tcp:lo', 'tcp:lo'], rails: 2 }],
])('over %s', (_, options) => {
  test.each([true, false])('messages, puts and gets are hidden if "encrypt" is %s', async (encrypt) => {
    const seen = [];
    async function watch(address) {
      const relay = await startRelay(Number(address.split(':')[1]), (chunk) => (seen.push(chunk), chunk));
      onTestFinished(relay.close);
      return relay;
    }
    const { server, connection, accepted } = await connectThrough(watch, { ...options, secret, encrypt });
    const shows = (text) => Buffer.concat(seen.splice(0)).includes(text);
    const handshake = Buffer.concat(seen.splice(0));
    for (const text of [secret, MARKER, btoa(MARKER), 'privateData']) expect(handshake.includes(text)).toBe(false);

    echo(accepted.stream());
    const remote = await connection.openRegion(accepted.expose(server.allocate(200_000), 'readwrite').key);
    for (const step of [
      () => (connection.stream().send(MARKER), first(connection.stream())),
      () => (connection.stream().send(Buffer.alloc(200_000, MARKER)), first(connection.stream())),
      () => remote.put(0, Buffer.alloc(200_000, MARKER)),
      () => remote.get(0, Buffer.alloc(200_000)),
    ]) {
      await step();
      expect(shows(MARKER)).toBe(!encrypt);
    }
    await connection.close();
  });
});

describe('on tcp', () => {
  const TCP = { ...QUIET, devices: ['tcp'] };

  /** Sends a message that passes, and two whose records go through `edit`. */
  async function tamper(edit, options) {
    const { sockets, connection, accepted } = await connectThrough(startRecordRelay, { ...TCP, ...options });
    const [{ toListener, toConnector }] = sockets;
    const outcome = outcomeOf(accepted.stream());
    const held = [];
    connection.stream().send('before');
    await connection.stream().flush();
    toListener.edit = (record) => (held.push(record), []);
    for (const text of ['one', 'two']) {
      connection.stream().send(text.padEnd(200));
      await until(() => held.filter(({ length }) => length > 200).length > (text === 'one' ? 0 : 1));
    }
    toListener.edit = (record) => [record];
    const earlier = { own: toListener.seen.filter((record) => !isTlsRecord(record)), back: toConnector.seen.at(-1) };
    for (const record of edit(held, earlier)) toListener.to.write(record);
    return { outcome, connection, accepted };
  }

  test.each([
    ['a changed stream', ([head, ...rest]) => [flipped(head, 2), ...rest]],
    ['a changed sequence number', ([head, ...rest]) => [flipped(head, 4), ...rest]],
    ['a changed counter', ([head, ...rest]) => [flipped(head, 12), ...rest]],
    ['changed ciphertext', ([head, ...rest]) => [flipped(head, 30), ...rest]],
    ['a changed tag', ([head, ...rest]) => [flipped(head, -1), ...rest]],
    ['a changed length', ([head, ...rest]) => [flipped(head, 0), ...rest]],
    ['a length of 0', (held) => [Buffer.alloc(32), ...held]],
    ['a dropped record', ([, ...rest]) => rest],
    ['a repeated record', (held, { own }) => [own.at(-held.length - 1), ...held]],
    ['reordered records', (held) => held.toReversed()],
    ['a reflected record', (held, { back }) => [back, ...held]],
  ])('%s fails the connection, and nothing from there on is delivered', async (_, edit) => {
    const { outcome, connection, accepted } = await tamper(edit);
    expect(await outcome).toEqual(['before', 'ERR_PROTOCOL']);
    expect(await accepted.closed).toEqual(withCode('ERR_PROTOCOL', /changed, cut, repeated or reordered/));
    expect(await connection.closed).toEqual(withCode('ERR_PEER_LOST'));
  });

  test('a record that is made longer than what follows is no sign of life', async () => {
    const { sockets, connection, accepted } = await connectThrough(startRecordRelay, { ...TCP, peerTimeoutMs: 1000 });
    sockets[0].toListener.edit = (record) => [record.length > 200 ? Buffer.from(record).fill(0x3f, 1, 2) : record];
    connection.stream().send(Buffer.alloc(200));
    expect(await accepted.closed).toEqual(withCode('ERR_PEER_LOST', /silent/));
  });

  test('a cut never looks like a clean close, wherever it falls', async () => {
    const outcomes = new Set();
    const [server, client] = await Promise.all([startEngine(TCP), startEngine(TCP)]);
    let accepted;
    const relay = await startRecordRelay((await server.listen({}, (each) => (accepted = each))).address);
    for (let passing = 0; !outcomes.has('message,'); passing += 8) {
      accepted = undefined;
      const connection = await client.connect(relay.address);
      await until(() => accepted);
      const { toListener } = relay.sockets.at(-1);
      let left = passing;
      toListener.edit = (record) => {
        if ((left -= record.length) >= 0) return [record];
        if (!toListener.to.writableEnded) toListener.to.end(record.subarray(0, record.length + left));
        return [];
      };
      connection.stream().send('message');
      await connection
        .stream()
        .flush()
        .catch(() => {});
      const closing = connection.close().catch(() => {});
      const outcome = (await outcomeOf(accepted.stream())).join();
      const cause = await accepted.closed;
      await closing;
      outcomes.add(outcome);
      if (outcome !== 'message,') expect(cause).toEqual(withCode('ERR_PEER_LOST'));
    }
    expect([...outcomes]).toEqual(['ERR_PEER_LOST', 'message,ERR_PEER_LOST', 'message,']);
  });

  test('records may arrive a few bytes at a time', async () => {
    const { sockets, connection, accepted } = await connectThrough(startRecordRelay, TCP);
    const { toListener } = sockets[0];
    let writing = Promise.resolve();
    toListener.edit = (record) => {
      for (let at = 0, size = 1; at < record.length; at += size, size += 1 + (size >> 1)) {
        const piece = record.subarray(at, at + size + 1 + (size >> 1)).subarray(0, size);
        writing = writing.then(() => new Promise((resolve) => toListener.to.write(piece, () => setImmediate(resolve))));
      }
      return [];
    };
    const [count] = await Promise.all([
      countPatterns(accepted.stream(), 70_001),
      sendPatterns(connection.stream(), 10, 70_001),
    ]);
    expect(count).toBe(10);
  });

  test('keys change under load, and no counter is used twice while the threads take turns', async () => {
    changeKeysOften();
    const { sockets, client, connection, accepted } = await connectThrough(startRecordRelay, TCP);
    const counts = Promise.all([countPatterns(accepted.stream(1), MiB), countPatterns(connection.stream(1), 1000)]);
    echo(accepted.stream());
    const pings = async () => {
      for (let count = 0; count < 200; count++) await (connection.stream().send('ping'), first(connection.stream()));
    };
    await until(() => client.stats().shards[0].workerBusyMs > 0);
    await Promise.all([
      sendPatterns(connection.stream(1), 48, MiB),
      sendPatterns(accepted.stream(1), 5000, 1000),
      pings(),
    ]);
    expect(await counts).toEqual([48, 5000]);
    for (const { seen } of Object.values(sockets[0])) {
      const counters = seen.filter((record) => !isTlsRecord(record)).map((record) => record.readUInt32LE(8));
      expect(counters).toEqual(counters.map((_, index) => index));
      expect(counters.length).toBeGreaterThan(200);
    }
  });
});

describe('on udp', () => {
  const UDP = { ...QUIET, devices: ['udp'] };
  const counterOf = (datagram) => datagram.readBigUInt64LE(8);

  test.each([
    ['a changed token', 'badTag', (datagram) => flipped(datagram, 0)],
    ['a changed counter', 'badTag', (datagram) => flipped(datagram, 13)],
    ['a counter beyond any', 'badTag', (datagram) => Buffer.from(datagram).fill(255, 8, 16)],
    ['changed ciphertext', 'badTag', (datagram) => flipped(datagram, 20)],
    ['a changed tag', 'badTag', (datagram) => flipped(datagram, -1)],
    ['a shortened datagram', 'badTag', (datagram) => datagram.subarray(0, -8)],
    ['a stub', 'malformed', (datagram) => datagram.subarray(0, 40)],
    ['a repeated datagram', 'replayed', (datagram) => datagram],
    ['a reflected datagram', 'badTag', (_, back) => back],
  ])('%s is dropped and counted', async (_, cause, change) => {
    const { toListener, toConnector, server, connection, accepted } = await connectThrough(startMiddlebox, UDP);
    const messages = collect(accepted.stream());
    toListener.edit = (datagram) => {
      toListener.edit = (later) => [later];
      return [change(datagram, toConnector.seen.at(-1)), datagram];
    };
    connection.stream().send('once');
    await connection.close();
    expect((await messages).map(String)).toEqual(['once']);
    expect(server.stats().drops).toMatchObject({ badTag: 0, replayed: 0, malformed: 0, [cause]: 1 });
  });

  test('a recorded Syn is not taken over and over', async () => {
    const { toListener, server, connection, accepted } = await connectThrough(startMiddlebox, UDP);
    const syn = toListener.seen.findLast((datagram) => counterOf(datagram) >= 2n ** 52n);
    toListener.edit = (datagram) => {
      toListener.edit = (later) => [later];
      return [syn, syn, syn, datagram];
    };
    connection.stream().send('after');
    expect(String(await first(accepted.stream()))).toBe('after');
    // The shard sees the first for the first time, unless the connector had sent it more than one.
    expect(server.stats().drops.replayed).toBeOneOf([2, 3]);
  });

  test('keys change under loss, repeats and reordering, and what is sent again has a new counter', async () => {
    changeKeysOften();
    const { toListener, toConnector, server, connection, accepted } = await connectThrough(startMiddlebox, UDP);
    for (const way of [toListener, toConnector]) {
      let late = [];
      way.edit = (datagram) => {
        const index = way.seen.length;
        if (index % 23 === 0) return [];
        if (index % 7 === 0) return (late.push(datagram), []);
        return index % 40 === 1 ? [datagram, datagram, ...late.splice(0)] : [datagram];
      };
    }
    const sides = [connection, accepted];
    const counts = Promise.all(sides.map((side) => countPatterns(side.stream(), 50_000)));
    await Promise.all(sides.map((side) => sendPatterns(side.stream(), 60, 50_000)));
    expect(await counts).toEqual([60, 60]);
    expect(connection.stats().links[0].retransmits).toBeGreaterThan(0);
    expect(server.stats().drops.badTag).toBe(0);
    expect(server.stats().drops.replayed).toBeGreaterThan(0);
    for (const { seen } of [toListener, toConnector]) expect(new Set(seen.map(counterOf)).size).toBe(seen.length);
  });

  test('a link follows its peer to a new address, and ends by a Fin', async () => {
    const { rebind, resetControlSockets, connection, accepted } = await connectThrough(startMiddlebox, UDP);
    echo(accepted.stream());
    await rebind('127.0.0.2');
    connection.stream().send(pattern(MiB));
    expect(isPattern(await first(connection.stream()), MiB)).toBe(true);
    resetControlSockets();
    await connection.close();
    expect(await accepted.closed).toBeUndefined();
  });

  test('a hang-up that is forged on the control socket is no clean close', async () => {
    const { resetControlSockets, connection, accepted } = await connectThrough(startMiddlebox, UDP);
    connection.stream().send('message');
    await connection.stream().flush();
    const outcome = outcomeOf(accepted.stream());
    await until(() => accepted.stats().messagesReceived === 1);
    resetControlSockets();
    expect(await outcome).toEqual(['message', 'ERR_PEER_LOST']);
  });
});
