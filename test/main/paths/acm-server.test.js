// ibacm's protocol, written from <infiniband/acm.h> and not from the source.
// @module-tag slow
import { existsSync } from 'node:fs';
import { connect } from 'node:net';
import { expect, onTestFinished, test } from 'vitest';
import { randomFrom } from '../../shared/link/reliable/network.js';
import { fileWith, HOSTS_FILE, ROUTES, shardwire, startServer } from '../../support/paths.js';
import { RawSocket, u32 } from '../../support/raw-peer.js';
import { SEEDED } from '../../support/seed.js';

const TYPE = { name: 1, ip: 2, ip6: 3, path: 0x10 };
const [SOURCE, DESTINATION] = [1, 2];
const STATUS = { invalid: 2, noData: 3, badSource: 7, badDestination: 9, badDestinationType: 10 };

const entry = (type, flags, info) => Buffer.concat([u32(flags, type), Buffer.from(info)], 72);

function byLid(dlid, slid = 0) {
  const record = Buffer.alloc(64);
  record.writeUInt16BE(dlid, 40);
  record.writeUInt16BE(slid, 42);
  return entry(TYPE.path, 0, record);
}

function request(entries, length = 16 + 72 * entries.length, version = 1) {
  return Buffer.concat([Buffer.of(version, 1, 0, 0, 0, 0, length, length >> 8), Buffer.from('some tid'), ...entries]);
}

class Client extends RawSocket {
  constructor(path) {
    super(connect(path));
    onTestFinished(() => void this.socket.destroy());
  }

  async readReply() {
    const header = await this.read(16);
    expect([header[0], header[1], String(header.subarray(8))]).toEqual([1, 0x81, 'some tid']);
    return { status: header[2], body: await this.read(header.readUInt16LE(6) - 16) };
  }

  resolve(...entries) {
    this.write(request(entries));
    return this.readReply();
  }
}

const serve = (options) =>
  startServer(['--route-file', fileWith(ROUTES), '--hosts-file', fileWith(HOSTS_FILE)], options);

test('a path comes by LID, name or address, with a source where the client named none', async () => {
  const client = new Client((await serve()).socket);
  const { status, body } = await client.resolve(byLid(16, 12));
  expect({ status, start: body.subarray(0, 8), length: body.length }).toEqual({
    status: 0,
    start: u32(0x2b, TYPE.path),
    length: 72,
  });
  expect(body.toString('hex', 8 + 40, 8 + 57)).toBe('0010000c00000000' + '0080ffff0001849092');

  const name = entry(TYPE.name, DESTINATION, 'node-a.example');
  const ip = entry(TYPE.ip, DESTINATION, [192, 0, 2, 3]);
  expect((await client.resolve(entry(TYPE.name, SOURCE, 'h2'), name)).body).toEqual(body);
  expect((await client.resolve(name)).body).toEqual(Buffer.concat([body, entry(TYPE.name, SOURCE, 'h2')]));
  expect((await client.resolve(ip)).body).toEqual(Buffer.concat([body, entry(TYPE.ip, SOURCE, [192, 0, 2, 2])]));
});

test('each failure has its status, in a header alone, and the client may go on', async () => {
  const client = new Client((await serve()).socket);
  for (const [entries, status] of [
    [[byLid(20)], STATUS.noData],
    [[byLid(0, 12)], STATUS.badDestination],
    [[], STATUS.badDestination],
    [[byLid(16, 99)], STATUS.badSource],
    [[entry(TYPE.name, SOURCE, 'stranger'), byLid(16)], STATUS.badSource],
    [[entry(9, DESTINATION, [])], STATUS.badDestinationType],
    [[byLid(0xffff)], STATUS.invalid],
  ]) {
    expect(await client.resolve(...entries)).toEqual({ status, body: Buffer.alloc(0) });
  }
});

test('requests may come byte by byte, or many at once before a hang-up', async () => {
  const client = new Client((await serve()).socket);
  for (const byte of request([byLid(16)]))
    await new Promise((resolve) => client.socket.write(Buffer.of(byte), resolve));
  client.socket.end(Buffer.concat(Array(2000).fill(request([byLid(16)]))));
  for (let count = 0; count <= 2000; count++) expect((await client.readReply()).status).toBe(0);
  await client.closed;
});

test('a short, oversized or malformed request, or a flood that is never read, harms no other client', async () => {
  const { socket } = await serve();
  const bystander = new Client(socket);
  const short = new Client(socket);
  short.write(request([byLid(16)]).subarray(0, 40));
  const flood = new Client(socket);
  flood.socket.pause().write(Buffer.concat(Array(100_000).fill(request([byLid(16)]))));

  for (const bad of [
    request([], 8),
    request([], 17),
    request(Array(9).fill(byLid(16))),
    request([], 65_535),
    request([], 16, 2),
  ]) {
    const client = new Client(socket);
    client.write(bad);
    expect((await client.readReply()).status).toBe(STATUS.invalid);
    await client.closed;
  }
  const random = randomFrom(SEEDED.seed);
  const junk = new Client(socket);
  for (let round = 0; round < 500; round++) {
    const info = () => Buffer.alloc(64).map(() => random.pick(0, 0, random.below(256)));
    const entries = Array.from({ length: random.below(9) }, () =>
      entry(random.pick(...Object.values(TYPE), 0), random.below(2 ** 32), info()),
    );
    expect((await junk.resolve(...entries)).status).toBeLessThanOrEqual(10);
  }
  expect((await bystander.resolve(byLid(16))).status).toBe(0);
  await short.closed;
  expect(flood.socket.writableLength).toBeGreaterThan(0);
  expect((await bystander.resolve(byLid(16))).status).toBe(0);
});

test("the server takes over a dead server's socket, but no live one and no other file, and removes its own", async () => {
  const { socket, child, exited } = await serve();
  for (const taken of [socket, fileWith('precious')]) {
    expect(await shardwire('paths', 'serve', '--socket', taken)).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/ERR_ADDRESS_IN_USE/),
    });
    expect(existsSync(taken)).toBe(true);
  }
  child.kill('SIGKILL');
  await exited;
  const successor = await serve({ socket });
  expect((await new Client(socket).resolve(byLid(16))).status).toBe(0);
  successor.child.kill('SIGTERM');
  expect(await successor.exited).toEqual([0, null]);
  expect(existsSync(socket)).toBe(false);
});

test('a socket that cannot be made is refused with the cause', async () => {
  for (const [socket, cause] of [
    [`${fileWith('')}.missing/acm.sock`, /ENOENT/],
    ['s'.repeat(107), /at most 105 bytes/],
  ]) {
    expect(await shardwire('paths', 'serve', '--socket', socket)).toMatchObject({
      code: 2,
      stderr: expect.stringMatching(cause),
    });
  }
});
