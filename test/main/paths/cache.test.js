import { existsSync } from 'node:fs';
import { createEngine } from 'shardwire';
import { expect, test } from 'vitest';
import { fileWith, HOSTS_FILE, ROUTES, shardwire } from '../../support/paths.js';
import { startEngine, withCode } from '../../support/peer.js';
import { first, sleep } from '../../support/tools.js';

const hasFabric = existsSync('/sys/class/infiniband');

async function openPaths(routes = ROUTES, ttlMs) {
  return (await startEngine({ paths: { routeFile: fileWith(routes), hostsFile: fileWith(HOSTS_FILE), ttlMs } })).paths;
}

test.skipIf(hasFabric)('without a fabric a lookup says so, and nothing else is affected', async () => {
  const engine = await startEngine();
  for (const query of [{ dlid: 1 }, { dgid: 'fe80::1' }, { address: 'somewhere' }]) {
    expect(engine.paths.peek(query)).toBeUndefined();
    await expect(engine.paths.resolve(query)).rejects.toEqual(
      withCode('ERR_UNSUPPORTED', /no InfiniBand or RoCE port/),
    );
  }
  await expect((await openPaths()).resolve({ dlid: 16 }, { fresh: true })).rejects.toEqual(withCode('ERR_UNSUPPORTED'));
  const { address } = await engine.listen({}, (connection) => connection.stream().send('unharmed'));
  expect(String(await first((await engine.connect(address)).stream()))).toBe('unharmed');
  expect(await shardwire('paths', 'resolve', '--dlid', '1')).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/no fabric/),
  });
});

test.each([
  [{ slid: 12 }, /no destination/],
  [{ dlid: 0, dgid: '::' }, /no destination/],
  [{ dlid: 0xc000 }, /"dlid"/],
  [{ dlid: '16' }, /"dlid"/],
  [{ dgid: 'fe80::g' }, /"dgid"/],
  [{ dLid: 16 }, /dLid/],
  [{ address: '' }, /"address"/],
  [{ dlid: 16, sl: 16 }, /"sl"/],
  [{ dlid: 16, serviceId: 1 }, /"serviceId"/],
  [{ dlid: 16, mtuBytes: 1500 }, /256, 512, 1024, 2048, 4096/],
  [{ dlid: 16, rateGbps: { above: 1, below: 9 } }, /"rateGbps"/],
  [null, /"query"/],
])('the query %o is refused', async (query, message) => {
  const { paths } = await startEngine();
  await expect(paths.resolve(query)).rejects.toEqual(withCode('ERR_INVALID_ARGUMENT', message));
  expect(() => paths.peek(query)).toThrow(withCode('ERR_INVALID_ARGUMENT', message));
});

test.each([[{ ttlMs: -1 }], [{ routeFile: 7 }], ['a file']])('the options %o are refused', async (paths) => {
  await expect(createEngine({ paths })).rejects.toEqual(withCode('ERR_INVALID_ARGUMENT', /"(ttlMs|routeFile|paths)"/));
});

test('only a record that matches every field given is found', async () => {
  const paths = await openPaths();
  const record = await paths.resolve({ dlid: 16 });
  const found = [
    record,
    { mtuBytes: { above: 1500 } },
    { rateGbps: { below: 200 } },
    { mtuBytes: 'best' },
    { pkey: 0x7fff },
    { reversible: false },
  ];
  for (const fields of found) expect(await paths.resolve({ dlid: 16, ...fields })).toEqual(record);
  for (const fields of [
    { sl: 0 },
    { mtuBytes: 4096 },
    { mtuBytes: { above: 2048 } },
    { dgid: 'fe80::10:7' },
    { serviceId: 1n },
  ]) {
    await expect(paths.resolve({ dlid: 16, ...fields })).rejects.toEqual(withCode('ERR_NO_PATH', /has no path/));
  }
  expect(() => (record.sl = 9)).toThrow(TypeError);
});

test('the local port is chosen by GID, by any of its LIDs and by partition', async () => {
  const paths = await openPaths(`${ROUTES}16 : 7 : 4 : 3\n`);
  const slOf = async (source) => (await paths.resolve({ dlid: 16, ...source })).sl;
  expect(
    await Promise.all(
      [{ slid: 12 }, { slid: 15 }, { sgid: 'fe80::10:3' }, { slid: 20 }, { sgid: 'fe80::20:ab' }].map(slOf),
    ),
  ).toEqual([1, 1, 1, 7, 7]);
  for (const source of [{ slid: 11 }, { slid: 21 }, { sgid: 'fe80::1' }, { slid: 12, pkey: 0x8002 }, {}]) {
    await expect(slOf(source)).rejects.toEqual(withCode('ERR_NO_PATH', /^Unknown source/));
  }
});

test('the counters count, and a listed route needs no wait', async () => {
  const paths = await openPaths();
  expect(paths.peek({ address: 'node-a.example' })).toBe(await paths.resolve({ dgid: 'fe80::10:5' }));
  await expect(paths.resolve({ address: 'stranger' })).rejects.toEqual(
    withCode('ERR_NO_PATH', /"stranger".*hosts file/),
  );
  await expect(paths.resolve({})).rejects.toThrow();
  expect(paths.peek({ dlid: 20 })).toBeUndefined();
  expect(paths.stats()).toEqual({
    resolves: 5,
    noData: 2,
    errors: 1,
    addressQueries: 1,
    addressCacheHits: 1,
    routeQueries: 0,
    routeCacheHits: 2,
    entries: 1,
  });
});

test('records expire, and can be dropped by destination', async () => {
  const [lasting, brief] = await Promise.all([openPaths(), openPaths(ROUTES, 20)]);
  const [kept, expiring] = [lasting, brief].map((paths) => paths.peek({ dlid: 16 }));
  await sleep(40);
  expect(lasting.peek({ dlid: 16 })).toBe(kept);
  expect(brief.peek({ dlid: 16 })).not.toBe(expiring);
  const other = lasting.peek({ dlid: 12 });
  lasting.invalidate({ dgid: 'FE80::10:5' });
  expect(lasting.peek({ dlid: 16 })).not.toBe(kept);
  expect(lasting.peek({ dlid: 12 })).toBe(other);
});

test("dropping one of a port's LIDs drops its others", async () => {
  const paths = await openPaths();
  const [, alias] = [16, 17].map((dlid) => paths.peek({ dlid }));
  paths.invalidate({ dlid: 16 });
  expect(paths.peek({ dlid: 17 })).not.toBe(alias);
});

test('the cache holds 65,536 records at most', async () => {
  const paths = await openPaths();
  const peek = (index) => paths.peek({ dlid: 16, rateGbps: { below: 200 + index } });
  const records = Array.from({ length: 70_000 }, (_, index) => peek(index));
  expect(paths.stats().entries).toBeLessThanOrEqual(65_536);
  expect(peek(69_999)).toBe(records.at(-1));
  expect(peek(0)).not.toBe(records[0]);
});

test('a closed engine looks up nothing', async () => {
  const engine = await startEngine({ paths: { routeFile: fileWith(ROUTES) } });
  await engine.close();
  await expect(engine.paths.resolve({ dlid: 16 })).rejects.toEqual(withCode('ERR_CLOSED'));
  expect(engine.paths.peek({ dlid: 16 })).toBeUndefined();
});

test('the command prints a record as text or JSON, and tells failures from bad input', async () => {
  const resolve = (...args) => shardwire('paths', 'resolve', '--route-file', fileWith(ROUTES), ...args);
  const [text, json, none, ...bad] = await Promise.all([
    resolve('--dgid', 'fe80::10:5', '--pkey', '0xffff', '--mtu-bytes', 'above:1024'),
    resolve('--dlid', '0x11', '--json'),
    resolve('--dlid', '20', '--json'),
    resolve('--dlid', 'sixteen'),
    resolve('--sl', '1'),
  ]);
  expect(text).toMatchObject({ code: 0, stdout: expect.stringMatching(/^dlid +16\n[^]*^pkey +0xffff$/m) });
  expect(JSON.parse(json.stdout)).toMatchObject({ serviceId: '0', dlid: 17, dgid: 'fe80::10:5', mtuBytes: 1024 });
  expect({ status: none.code, ...JSON.parse(none.stdout) }).toMatchObject({
    status: 1,
    error: { code: 'ERR_NO_PATH' },
  });
  expect(bad).toMatchObject(
    [/--dlid.*whole number/, /no destination/].map((cause) => ({ code: 2, stderr: expect.stringMatching(cause) })),
  );
});
