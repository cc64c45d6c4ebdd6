// @module-tag slow
import { expect, test } from 'vitest';
import { Authority } from '../../support/certificates.js';
import { runProgram } from '../../support/peer.js';
import { expectFailures, freePort, join, shareJob, variablesFor } from '../../support/ranks.js';

const take = shareJob(4);
const authority = new Authority('job');

/** Each rank's error, or its rank and size. */
const joinEach = (job, variables, timeoutMs = []) =>
  Promise.all(
    variables.map((each, index) =>
      job.ranks[index].run(join, { variables: each, timeoutMs: timeoutMs[index] }).catch((error) => error),
    ),
  );

test.each([
  ['Open MPI', 'OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', { SLURM_PROCID: 0, SLURM_NTASKS: 9 }],
  ['Slurm', 'SLURM_PROCID', 'SLURM_NTASKS', {}],
  ['torchrun', 'RANK', 'WORLD_SIZE', { SLURM_PROCID: 0, SLURM_NTASKS: 9 }],
  [
    'torchrun under srun --mpi=pmi2',
    'RANK',
    'WORLD_SIZE',
    { TORCHELASTIC_RUN_ID: 'none', PMI_FD: 999, PMI_RANK: 0, PMI_SIZE: 1 },
  ],
  ['srun', 'SLURM_PROCID', 'SLURM_STEP_NUM_TASKS', { SLURM_JOB_ID: 7, SLURM_NTASKS: 9 }],
  ['Kubernetes', 'JOB_COMPLETION_INDEX', 'WORLD_SIZE', {}],
])("ranks meet by %s's variables, on the port after MASTER_PORT", async (_, rankName, sizeName, outer) => {
  const port = await freePort();
  const variables = [{ SHARDWIRE_PORT: port }, { MASTER_PORT: port - 1 }].map((where, rank) => ({
    ...outer,
    ...where,
    [rankName]: rank,
    [sizeName]: 2,
    MASTER_ADDR: 'localhost',
  }));
  expect(await joinEach(take(2), variables)).toEqual([
    [0, 2],
    [1, 2],
  ]);
});

test.each([
  [{ RANK: 0 }, /WORLD_SIZE is not set/],
  [{ WORLD_SIZE: 2 }, /RANK is not set/],
  [{ RANK: 2, WORLD_SIZE: 2 }, /"RANK" must be an integer from 0 to 1/],
  [{ RANK: 0, WORLD_SIZE: '2x' }, /"WORLD_SIZE" must be/],
  [{ OMPI_COMM_WORLD_RANK: 1, OMPI_COMM_WORLD_SIZE: 2 }, /MASTER_ADDR is not set/],
  [{ RANK: 1, WORLD_SIZE: 2, MASTER_ADDR: '127.0.0.1' }, /SHARDWIRE_PORT or MASTER_PORT is not set/],
  [{ RANK: 1, WORLD_SIZE: 2, MASTER_ADDR: 'localhost:5' }, /"MASTER_ADDR" must be/],
  // Rank 0 would only listen, never call.
  [{ RANK: 0, WORLD_SIZE: 2, MASTER_ADDR: '192.0.2.1', MASTER_PORT: 5 }, /beyond loopback.*secret/],
  [{ PMI_FD: 999, PMI_RANK: 1, PMI_SIZE: 2 }, /PMI_FD 999.*tsx.*-pmi-port/],
  [{ PMI_PORT: '127.0.0.1', PMI_ID: 0 }, /"PMI_PORT" must be/],
  [{ PMI_FD: 999, PMI_RANK: 0, PMI_SIZE: 1, RANK: 1, WORLD_SIZE: 2 }, /PMI_RANK=0 PMI_SIZE=1 and RANK=1 WORLD_SIZE=2/],
  [{ OMPI_COMM_WORLD_RANK: 0, OMPI_COMM_WORLD_SIZE: 4, RANK: 1, WORLD_SIZE: 2 }, /disagree, OMPI_COMM_WORLD_RANK=0/],
  [{ RANK: 0, WORLD_SIZE: 1, SLURM_PROCID: 3, SLURM_STEP_NUM_TASKS: 4 }, /disagree.*SLURM_STEP_NUM_TASKS=4/],
  [{ PMIX_RANK: 1 }, /PMIx is not supported/],
])('%o is refused with %s', async (variables, message) => {
  expectFailures(await joinEach(take(1), [variables]), 'ERR_INVALID_ARGUMENT', message);
});

test('a batch script of Slurm is a group of one', async () => {
  expect(await joinEach(take(1), [{ SLURM_JOB_ID: 7, SLURM_PROCID: 0, SLURM_NTASKS: 4 }])).toEqual([[0, 1]]);
});

test.each([0, 1])('a rank that never arrives is named to all, when rank %i gives up first', async (impatient) => {
  const job = take(3);
  await job.join();
  await job.run(({ group }) => group.close());
  const variables = (await variablesFor(5)).filter(({ RANK }) => RANK !== 2 && RANK !== 4);
  const timeouts = variables.map(({ RANK }) => (RANK === impatient ? 1500 : undefined));
  expectFailures(await joinEach(job, variables, timeouts), 'ERR_TIMEOUT', /ranks 2, 4 \(of 5\) to arrive/);
});

test('so is rank 0', async () => {
  const errors = await joinEach(take(1), (await variablesFor(2)).slice(1), [500]);
  expectFailures(errors, 'ERR_TIMEOUT', /rank 0 to arrive.*127\.0\.0\.1.*ECONNREFUSED/);
});

test('a rank that is claimed twice is named, also once the group stands', async () => {
  const job = take(3);
  const [zero, one] = await variablesFor(3);
  expectFailures(await joinEach(job, [zero, one, one]), 'ERR_INVALID_ARGUMENT', /Rank 1 was claimed twice/, 1);

  const pair = await variablesFor(2);
  await joinEach(job, pair);
  const late = job.first(1, 2);
  expectFailures(await joinEach(late, [pair[1]]), 'ERR_INVALID_ARGUMENT', /Rank 1 was claimed twice/, 1);
  expectFailures(await joinEach(late, [pair[0]]), 'ERR_ADDRESS_IN_USE', /rank 0 was claimed twice/, 0);
  expect(await job.first(2).run(async ({ group }) => (await group.allGather('x')).length)).toEqual([2, 2]);
});

test('sizes that disagree are named', async () => {
  const [zero, one] = await variablesFor(2);
  const errors = await joinEach(take(2), [zero, { ...one, WORLD_SIZE: 3 }]);
  expectFailures(errors, 'ERR_INVALID_ARGUMENT', /Rank 1 says that the group's size is 3, but rank 0 says 2/, 1);
});

test('the same ranks can form one group after another, and two at once', async () => {
  const job = take(3);
  const variables = await variablesFor(3);
  for (let round = 0; round < 5; round++) {
    const rounds = job.ranks.map(async (rank, index) => {
      await rank.run((context) => void (context.state.earlier = context.group));
      await rank.run(join, { variables: variables[index] });
      return rank.run(async ({ group, state }) => {
        await state.earlier?.close();
        return (await group.allGather(`${group.rank}`)).join();
      });
    });
    expect(await Promise.all(rounds)).toEqual(Array(3).fill('0,1,2'));
  }
});

test('alone, a process is a group of one, which does not keep it alive', async () => {
  const program = async ({ createEngine, load }) => {
    const group = await (await load('shardwire')).joinGroup(await createEngine());
    await group.barrier();
    console.log(group.rank, group.size, `${await group.broadcast(0, 'a')}${await group.allGather('b')}`);
  };
  expect(await runProgram(program)).toEqual({ status: 0, stdout: '0 1 ab', stderr: '' });
});

test('a pending receive keeps a group of one alive', async () => {
  const program = async ({ createEngine, load }) => {
    const group = await (await load('shardwire')).joinGroup(await createEngine());
    setTimeout(() => group.send(0, 0, 'late'), 100).unref();
    console.log(String((await group.receive()).data));
  };
  expect(await runProgram(program)).toEqual({ status: 0, stdout: 'late', stderr: '' });
});

test("closing the engine closes its group and its join, and a wrong secret does not disturb another's", async () => {
  const program = async ({ createEngine, load }) => {
    const { joinGroup } = await load('shardwire');
    const engines = await Promise.all(
      ['right', 'wrong', 'right', 'right'].map((word) => createEngine({ secret: word.repeat(4) })),
    );
    const joinAs = (RANK, engine) => Object.assign(process.env, { RANK }) && joinGroup(engines[engine]);
    const root = joinAs(0, 0);
    console.log(await joinAs(1, 1).catch(({ code }) => code));
    const [zero, one] = await Promise.all([root, joinAs(1, 2)]);
    await Promise.all([one.send(0, 0, 'sent'), engines[2].close()]);
    console.log(String((await zero.receive()).data), await zero.receive({ from: 1 }).catch(({ code }) => code));
    const [{ reason }] = await Promise.allSettled([joinAs(1, 3), ...engines.map((engine) => engine.close())]);
    console.log(reason.code);
  };
  const [env] = await variablesFor(2);
  expect(await runProgram(program, undefined, { env })).toEqual({
    status: 0,
    stdout: 'ERR_AUTH\nsent ERR_CLOSED\nERR_CLOSED',
    stderr: '',
  });
});

test.each(['secret', 'tls'])('with a %s, no socket of a group shows a frame or a message', async (kind) => {
  const program = async ({ createEngine, load }, options) => {
    const [{ joinGroup }, { subscribe }] = [await load('shardwire'), await load('node:diagnostics_channel')];
    const [sockets, ciphers] = [[], new Set()];
    subscribe('net.server.socket', ({ socket }) =>
      sockets.push(socket.once('data', ([first]) => (socket.first = first))),
    );
    subscribe('shardwire:connection:open', ({ connection }) => ciphers.add(connection.cipher));
    const engines = await Promise.all([0, 1].map(() => createEngine({ ...options, devices: ['tcp'] })));
    const [zero, one] = await Promise.all(
      engines.map((engine, RANK) => Object.assign(process.env, { RANK }) && joinGroup(engine)),
    );
    await one.send(0, 0, 'sent');
    console.log(
      String((await zero.receive()).data),
      [...ciphers],
      [...new Set(sockets.map(({ first }) => first))],
      sockets.length > 1,
    );
    await Promise.all(engines.map((engine) => engine.close()));
  };
  const options = kind === 'tls' ? { tls: authority.issue('rank') } : { secret: 'sixteen bytes ok' };
  const [env] = await variablesFor(2);
  const TLS_HANDSHAKE = 22;
  expect(await runProgram(program, options, { env })).toEqual({
    status: 0,
    stdout: `sent [ 'aes-128-gcm' ] [ ${TLS_HANDSHAKE} ] true`,
    stderr: '',
  });
});

test("a connection that is led to another rank's port delivers nothing there", async () => {
  const program = async ({ createEngine, load }) => {
    const [{ joinGroup }, net] = [await load('shardwire'), (await load('node:net')).default];
    const engines = await Promise.all([0, 1, 2].map(() => createEngine()));
    const groups = await Promise.all(
      engines.map((engine, RANK) => Object.assign(process.env, { RANK }) && joinGroup(engine)),
    );
    // Rank 0's first call shows rank 1's port, and its second is led there too.
    const { connect } = net.Socket.prototype;
    let port;
    net.Socket.prototype.connect = function ([options, ...rest]) {
      return connect.call(this, { ...options, port: (port ??= options.port) }, ...rest);
    };
    (await groups[0].peer(1)).stream().send('for 1');
    (await groups[1].peer(0)).stream().onMessage((message) => console.log(String(message)));
    const outcomes = await Promise.allSettled([groups[0].peer(2), groups[1].receive()]);
    console.log(outcomes.map(({ reason }) => `${reason.code} ${reason.rank}`).join());
    await Promise.all(engines.map((engine) => engine[Symbol.asyncDispose]()));
  };
  const [env] = await variablesFor(3);
  expect(await runProgram(program, undefined, { env })).toEqual({
    status: 0,
    stdout: 'for 1\nERR_PEER_LOST 2,ERR_PEER_LOST 2',
    stderr: '',
  });
});

test('two jobs meet by a port name, and a port takes one job after another', async () => {
  const job = take(4);
  const [servers, clients] = await Promise.all([job.first(1).join(), job.first(3, 1).join()]);
  const [name] = await servers.run(({ group }) => group.openPort());
  const greet = async ({ group }, [verb, name]) => {
    const others = await group[verb](group.rank === 0 ? `${name}\n` : '');
    for (let rank = 0; rank < others.size; rank++) await others.send(rank, group.rank, verb);
    const heard = [];
    for (let from = 0; from < others.size; from++) heard.push(`${(await others.receive({ from, tag: from })).data}`);
    await others.close();
    return heard.join();
  };
  expectFailures(
    await servers.failures(({ group }, name) => group.accept(name, { timeoutMs: 20 }), name),
    'ERR_TIMEOUT',
    /accept/,
  );
  for (let round = 0; round < 2; round++) {
    expect(await Promise.all([servers.run(greet, ['accept', name]), clients.run(greet, ['connect', name])])).toEqual([
      ['connect,connect,connect'],
      ['accept', 'accept', 'accept'],
    ]);
  }

  const guess = name.replace(/[\da-f]{32}/, '0'.repeat(32));
  expectFailures(await clients.failures(greet, ['connect', guess]), 'ERR_AUTH', /different secrets/);
  expectFailures(await clients.failures(greet, ['accept', name]), 'ERR_INVALID_ARGUMENT', /not a port that this group/);
  await servers.run(({ group }) => group.close());
  expectFailures(await clients.failures(greet, ['connect', name]), 'ERR_UNREACHABLE', /ECONNREFUSED/);
  await clients.run(({ group }) => group.barrier());
});

test("every rank learns a port's name, and only rank 0's counts in accept", async () => {
  const job = take(3);
  const [servers, clients] = await Promise.all([job.first(2).join(), job.first(1, 2).join()]);
  const [name, same] = await servers.run(({ group }) => group.openPort());
  expect(same).toBe(name);
  const meet = async ({ group }, [verb, name]) => {
    const others = await group[verb](group.rank === 0 ? name : 'nonsense');
    await others[Symbol.asyncDispose]();
    return others.size;
  };
  const sizes = [servers.run(meet, ['accept', name]), clients.run(meet, ['connect', name])];
  expect(await Promise.all(sizes)).toEqual([[1, 1], [2]]);
});
