import { createEngine, joinGroup, ShardwireError } from 'shardwire';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { withCode } from '../support/peer.js';
import { echo, first } from '../support/tools.js';

let engine, address, connection, stream;
beforeAll(async () => {
  engine = await createEngine();
  ({ address } = await engine.listen({}, (accepted) => echo(accepted.stream())));
  connection = await engine.connect(address);
  stream = connection.stream();
});
afterAll(() => engine.close());

const naming = (name) => withCode('ERR_INVALID_ARGUMENT', new RegExp(`"${name.replace(/[[\]]/g, '\\$&')}"`));
const cases = (table) => Object.entries(table).flatMap(([name, values]) => values.map((value) => [name, value]));
const NOT_COUNTS = [-1, 1.5, NaN, Infinity, '1', null, 1n];

test.each(
  cases({
    devices: ['tcp', [], ['pigeon'], ['tcp:'], [3], null],
    rails: [0, ...NOT_COUNTS],
    shardsPerDevice: [0, 65, '2'],
    progress: ['inline', null],
    secret: ['', new Uint8Array(15), 1234, null],
    spinUs: NOT_COUNTS,
    peerTimeoutMs: [0, 99, 2 ** 31],
    maxMessageBytes: [0, 2 ** 32],
    maxQueuedBytes: [-1, '1'],
  }),
)('createEngine refuses %s: %o', async (name, value) => {
  await expect(createEngine({ [name]: value })).rejects.toEqual(naming(name));
});

test.each(cases({ host: ['', 5, 'a b'], port: [65_536, ...NOT_COUNTS], insecure: ['yes'], decide: [true] }))(
  'listen refuses %s: %o',
  async (name, value) => {
    await expect(engine.listen({ [name]: value }, () => {})).rejects.toEqual(naming(name));
  },
);

test.each([
  undefined,
  80,
  '',
  'localhost',
  'localhost:',
  ':80',
  'localhost:0',
  'localhost:65536',
  '::1:80',
  '[nope]:80',
  'tcp://localhost:80',
])('connect refuses the address %o', async (bad) => {
  await expect(engine.connect(bad)).rejects.toEqual(naming('address'));
});

test.each([['text'], [new Uint8Array(4097)]])('connect refuses bad private data', async (privateData) => {
  await expect(engine.connect(address, { privateData })).rejects.toEqual(naming('privateData'));
});

const withDeadline = [
  (options) => engine.connect(address, options),
  (options) => engine.close(options),
  (options) => connection.close(options),
  (options) => stream.write('x', options),
  (options) => stream.drain(options),
  (options) => stream.flush(options),
];

test.each(cases({ timeoutMs: [-1, NaN, '5'], signal: [{}, null] }))(
  'every deadline refuses %s: %o',
  async (name, value) => {
    for (const call of withDeadline) await expect(call({ [name]: value })).rejects.toEqual(naming(name));
  },
);

const suggesting = (key, nearest) =>
  withCode('ERR_INVALID_ARGUMENT', new RegExp(`^(?!.*its value).*unknown key "${key}"; the nearest is "${nearest}"`));

test.each([
  ['secrets', 'secret', createEngine],
  ['SECRET', 'secret', createEngine],
  ['device', 'devices', createEngine],
  ['shards', 'shardsPerDevice', createEngine],
  ['timeoutMs', 'peerTimeoutMs', createEngine],
  ['maxMessageSize', 'maxMessageBytes', createEngine],
  ['hostFile', 'hostsFile', (paths) => createEngine({ paths })],
  ['onDecide', 'decide', (options) => engine.listen(options, () => {})],
  ['prot', 'port', (options) => engine.listen(options, () => {})],
  ['data', 'privateData', (options) => engine.connect(address, options)],
  ['mtu', 'mtuBytes', (query) => engine.paths.resolve({ dlid: 1, ...query })],
  ['refresh', 'fresh', (options) => engine.paths.resolve({ dlid: 1 }, options)],
])('the unknown key %s is refused, and %s is suggested', async (key, nearest, call) => {
  for (const value of ['its value', undefined])
    await expect(call({ [key]: value })).rejects.toEqual(suggesting(key, nearest));
});

test("every deadline refuses an unknown key, a group's too", async () => {
  const group = await joinGroup(engine);
  const calls = [
    ...withDeadline,
    (options) => connection.openRegion(Buffer.alloc(32), options),
    (options) => engine.allocate(1).free(options),
    (options) => joinGroup(engine, options),
    (options) => group.send(0, 0, 'x', options),
    (options) => group.peer(0, options),
    (options) => group.broadcast(0, 'x', options),
    ...['receive', 'barrier', 'openPort', 'close'].map((verb) => (options) => group[verb](options)),
    ...['allGather', 'accept', 'connect'].map((verb) => (options) => group[verb]('x', options)),
  ];
  for (const call of calls) {
    await expect(call({ timeout: 1 })).rejects.toEqual(suggesting('timeout', 'timeoutMs'));
    await expect(call({ abortSignal: null })).rejects.toEqual(suggesting('abortSignal', 'signal'));
    await expect(call(new AbortController().signal)).rejects.toEqual(naming('options'));
  }
  await expect(group.receive({ tags: 1 })).rejects.toEqual(suggesting('tags', 'tag'));
});

test('a signal that is aborted already stops the call before it does anything', async () => {
  for (const call of withDeadline)
    await expect(call({ signal: AbortSignal.abort() })).rejects.toHaveProperty('name', 'AbortError');
});

test('options must be an object, and handlers functions', async () => {
  for (const call of [createEngine, (options) => engine.listen(options, () => {}), ...withDeadline]) {
    await expect(call(5)).rejects.toEqual(naming('options'));
  }
  await expect(engine.listen({})).rejects.toEqual(naming('onConnection'));
  expect(() => connection.onStream()).toThrow(naming('handler'));
  expect(() => stream.onMessage('x')).toThrow(naming('handler'));
  expect(() => stream.onView(async () => {})).toThrow(naming('handler'));
});

test.each([65_536, ...NOT_COUNTS])('stream refuses the id %o', (id) => {
  expect(() => connection.stream(id)).toThrow(naming('id'));
});

test.each(
  cases({
    data: [undefined, null, 5, {}, new ArrayBuffer(4)],
    'data[1]': [
      ['a', 5],
      ['a', ['b']],
    ],
  }),
)('send and write refuse %s: %o', async (name, value) => {
  expect(() => stream.send(value)).toThrow(naming(name));
  await expect(stream.write(value)).rejects.toBeInstanceOf(ShardwireError);
});

test('none of that has sent anything or harmed the connection', async () => {
  stream.send('first');
  expect(String(await first(stream))).toBe('first');
});
