// Needs root and Debian's mpich and openmpi-bin.
import { execFile, execFileSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';
import { signalFile } from '../support/peer.js';
import { expectFailures, freePort, join, startJob, variablesFor } from '../support/ranks.js';
import { until } from '../support/tools.js';
import { layCable, SECRET } from './cable.js';

const HALO = [process.execPath, fileURLToPath(new URL('../../examples/halo.js', import.meta.url))];
const LAUNCHERS = {
  mpich: ['mpiexec.mpich'],
  'mpich -pmi-port': ['mpiexec.mpich', '-pmi-port'],
  openmpi: ['mpirun.openmpi', '--allow-run-as-root', '--oversubscribe', '--bind-to', 'none'],
};

/** Each of `parts` is a number of ranks and their command. Only Open MPI is told where to meet. */
async function launch(launcher, parts, variables) {
  const [command, ...flags] = LAUNCHERS[launcher];
  const args = parts.flatMap(([count, ...program], index) => [...(index ? [':'] : []), '-n', `${count}`, ...program]);
  const bootstrap = launcher === 'openmpi' && {
    MASTER_ADDR: '127.0.0.1',
    MASTER_PORT: (await freePort()) - 1,
    ...variables,
  };
  const options = { env: { ...process.env, ...bootstrap }, timeout: 50_000 };
  const { stdout, stderr } = await promisify(execFile)(command, [...flags, ...args], options);
  return (stdout + stderr).trim();
}

const run = ({ prefix }, script) => String(execFileSync(prefix[0], [...prefix.slice(1), 'sh', '-ec', script]));

const programOf = (body, ...args) => [
  process.execPath,
  '--input-type=module',
  '-e',
  `await (${body})(await import('shardwire'), await import('node:fs'), ...${JSON.stringify(args)})`,
];

for (const launcher of Object.keys(LAUNCHERS)) {
  test.each([1, 2, 5, 16])(`the halo exchange runs under ${launcher} with %i ranks`, async (size) => {
    const devices =
      Array(size - 1)
        .fill('shm')
        .join(' ') || 'nothing';
    expect(await launch(launcher, [[size, ...HALO]])).toBe(
      `${size} ranks agree with one. Between neighbours: ${devices}`,
    );
  });

  // Another host cannot reach a launcher's port that is on this one's loopback.
  if (launcher.endsWith('-pmi-port')) continue;
  test(`the halo exchange runs under ${launcher} across two hosts`, async () => {
    const { a, b } = layCable();
    const parts = [a, b].map(({ prefix }) => [2, ...prefix, ...HALO]);
    expect(await launch(launcher, parts, { MASTER_ADDR: a.address, SHARDWIRE_SECRET: SECRET })).toBe(
      '4 ranks agree with one. Between neighbours: shm tcp shm',
    );
  });
}

test('four ranks train the model that one process does', async () => {
  const training = fileURLToPath(new URL('../../examples/training.js', import.meta.url));
  expect(await launch('mpich', [[4, process.execPath, training]])).toMatch(
    /^4 ranks learn what one does, and get 9\d\d/,
  );
});

test('a wrapper that does not pass PMI_FD on is named, and works with -pmi-port', async () => {
  // As npm exec does, it passes on only the standard descriptors.
  const wrapper = "child_process.spawnSync(process.argv[1], process.argv.slice(2), { stdio: 'inherit' })";
  const printSize = async ({ createEngine, joinGroup }) => {
    const engine = await createEngine();
    console.log(
      await joinGroup(engine).then(
        ({ size }) => size,
        ({ message }) => message,
      ),
    );
    await engine.close();
  };
  const parts = [[2, process.execPath, '-e', wrapper, '--', ...programOf(printSize)]];
  expect(await launch('mpich', parts)).toMatch(/^Cannot use PMI_FD.*wrapper.*mpiexec -pmi-port/);
  expect(await launch('mpich -pmi-port', parts)).toBe('2\n2');
});

test("without a secret, a MASTER_ADDR that is this host's own means loopback, unless ranks are elsewhere too", async () => {
  const { a } = layCable();
  const job = startJob(2, () => a.prefix);
  await expect(job.join({ MASTER_ADDR: a.address, LOCAL_WORLD_SIZE: 1 })).rejects.toMatchObject({
    message: expect.stringMatching(/beyond loopback/),
  });
  await job.join({ MASTER_ADDR: a.address, LOCAL_WORLD_SIZE: 2 });
  const listening = run(a, 'ss -Hltn');
  expect(new Set(listening.match(/\S+(?=:\d+\s)/g))).toEqual(new Set(['127.0.0.1']));
});

test.each(['mpich', 'openmpi'])(
  'under %s, hosts that share only link-local addresses form a group',
  async (launcher) => {
    const { a, b } = layCable();
    for (const [index, host] of [a, b].entries()) {
      const script = `for link in docker0 container0 eth0; do ip link set $link down; ip address flush $link; done
      ip link set eth0 name only${index} addrgenmode none
      ip address add fe80::${index + 1}/64 dev only${index} nodad && ip link set only${index} up`;
      run(host, script);
    }
    const isUp = (host) => /only.*state UP/.test(run(host, 'ip link'));
    await until(() => [a, b].every(isUp));
    const parts = [a, b].map(({ prefix }) => [2, ...prefix, ...HALO]);
    expect(await launch(launcher, parts, { MASTER_ADDR: 'fe80::1%only0', SHARDWIRE_SECRET: SECRET })).toBe(
      '4 ranks agree with one. Between neighbours: shm tcp shm',
    );
  },
);

test('a rank that came to rank 0 by IPv4 finds the interface to one that came by a link-local address', async () => {
  const { a, b } = layCable();
  run(a, 'ip address add fe80::1/64 dev eth0 nodad');
  // The right interface is neither the first, nor named as on rank 0's host.
  run(
    b,
    `ip link set eth0 down && ip link set eth0 name lan0 && ip link set lan0 up
    ip address add fe80::2/64 dev lan0 nodad && ip address add fe80::3/64 dev docker0 nodad`,
  );
  await until(() => /eth0.*state UP/.test(run(a, 'ip link')) && /lan0.*state UP/.test(run(b, 'ip link')));
  const job = startJob(3, (rank) => (rank === 0 ? a : b).prefix);
  const variables = await variablesFor(3, { MASTER_ADDR: a.address });
  variables[2].MASTER_ADDR = 'fe80::1%lan0';
  const options = { engineOptions: { secret: SECRET }, timeoutMs: 20_000 };
  await Promise.all(job.ranks.map((peer, rank) => peer.run(join, { ...options, variables: variables[rank] })));
  const ranks = await job.run(async ({ group }) => (await group.allGather(`${group.rank}`)).join());
  expect(ranks).toEqual(Array(3).fill('0,1,2'));
});

test('two jobs on two hosts meet by a port name, in the second group of each', async () => {
  const meet = async ({ createEngine, joinGroup }, fs, verb, file) => {
    const engine = await createEngine();
    await (await joinGroup(engine)).close();
    const group = await joinGroup(engine);
    if (verb === 'accept') fs.writeFileSync(`${file}.${group.rank}`, await group.openPort());
    if (verb === 'accept' && group.rank === 0) fs.renameSync(`${file}.0`, file);
    while (!fs.existsSync(file)) await new Promise((resolve) => setTimeout(resolve, 10));
    const others = await group[verb](fs.readFileSync(file, 'utf8'));
    let total = 0;
    for (let rank = 0; rank < others.size; rank++) await others.send(rank, 0, `${10 + group.rank}`);
    for (let rank = 0; rank < others.size; rank++) total += Number((await others.receive()).data);
    const totals = await group.allGather(`${total}`);
    if (group.rank === 0) console.log(totals.join(' '));
    await engine.close();
  };
  const { a, b } = layCable();
  const file = signalFile();
  const outputs = await Promise.all([
    launch('mpich', [[2, ...a.prefix, ...programOf(meet, 'accept', file)]]),
    // Its rank 0 is on the other job's host, and so reaches that by loopback, which its other ranks cannot.
    launch('mpich', [
      [1, ...a.prefix, ...programOf(meet, 'connect', file)],
      [2, ...b.prefix, ...programOf(meet, 'connect', file)],
    ]),
  ]);
  expect(outputs).toEqual(['33 33', '21 21 21']);
});

test('a host that is cut off is lost, also after another rank has left', async () => {
  const { a, b, cables } = layCable();
  const job = startJob(3, (rank) => (rank < 2 ? a : b).prefix);
  await job.join({ MASTER_ADDR: a.address }, { secret: SECRET });
  await cables('cut', 0, 'silent');
  await job.ranks[1].run(({ group }) => group.close());
  expectFailures(await job.first(1).failures(({ group }) => group.receive()), 'ERR_PEER_LOST', /went away.*silent/, 2);
});
