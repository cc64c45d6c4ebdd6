// Who may connect without a secret. Changing user takes root.
import { execFileSync, spawnSync } from 'node:child_process';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { constants } from 'node:os';
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest';
import { sockDiag } from '../../../dist/shared/native/sock-diag.js';
import { Peer, runProgram, startEngine, withCode } from '../../support/peer.js';
import { expectFailures, join, variablesFor } from '../../support/ranks.js';
import { frame, hello } from '../../support/raw-peer.js';
import { until } from '../../support/tools.js';

const IS_ROOT = process.geteuid() === 0;
const HAS_USER_NAMESPACES = spawnSync('unshare', ['-Ur', 'true']).status === 0;
const NOBODY = 65_534;
/** Beyond what a signed 32-bit integer holds. */
const OTHER = 3_000_000_000;

describe("the kernel's word", () => {
  async function accept(listenHost, host) {
    const server = createServer({ allowHalfOpen: true });
    await once(server.listen(0, listenHost), 'listening');
    const client = connect(server.address().port, host);
    const [[socket]] = await Promise.all([once(server, 'connection'), once(client, 'connect')]);
    onTestFinished(() => void [server.close(), socket.destroy(), client.destroy()]);
    return { client, socket, uidOfClient: () => sockDiag.tcpPeerUid(socket._handle.fd) };
  }

  test.each([
    ['127.0.0.1', '127.0.0.1'],
    ['127.0.0.9', '127.0.0.9'],
    ['::1', '::1'],
    ['127.0.0.1', '::ffff:127.0.0.1'],
    ['::ffff:127.0.0.1', '127.0.0.1'],
    ['::ffff:127.0.0.1', '::ffff:127.0.0.1'],
  ])('names the user of a client, on %s from %s', async (listenHost, host) => {
    expect((await accept(listenHost, host)).uidOfClient()).toBe(process.geteuid());
  });

  test.each(['end', 'destroy', 'resetAndDestroy'])('names nobody after its %s', async (verb) => {
    const { client, socket, uidOfClient } = await accept('127.0.0.1', '127.0.0.1');
    // Node would close this end when it read the reset.
    socket._handle.readStop();
    await once(client[verb](), verb === 'end' ? 'finish' : 'close');
    expect([constants.errno.ENOTCONN, constants.errno.ENOENT]).toContain(-uidOfClient());
  });
});

test('a client that has sent its hello and closed is not taken for root', async () => {
  const errors = [];
  const note = ({ error }) => errors.push(error);
  subscribe('shardwire:accept:error', note);
  onTestFinished(() => void unsubscribe('shardwire:accept:error', note));
  const { port } = await (await startEngine()).listen({}, () => {});
  const bytes = JSON.stringify([...frame(hello())]);
  const client = `net.connect(${port}, '127.0.0.1').write(Buffer.from(${bytes}), () => process.exit())`;
  execFileSync(process.execPath, ['-e', client]);
  await until(() => errors.length > 0);
  expect(errors).toEqual([withCode('ERR_AUTH', /hung up/)]);
});

describe.runIf(IS_ROOT)('between users', () => {
  const options = { devices: ['tcp:lo', 'tcp:lo'], rails: 2 };
  const secret = 'one that both users have';
  let nobody, other;

  /** The checkout may not be readable to that user, so the workers start first. */
  async function startAs(uid) {
    const peer = new Peer();
    await peer.run(
      async (context, [uid, options, secret]) => {
        context.engine = await context.createEngine(options);
        context.guarded = await context.createEngine({ devices: ['tcp'], secret });
        await context.load('shardwire');
        for (const engine of [context.engine, context.guarded])
          await engine.connect((await engine.listen({}, () => {})).address);
        process.setuid(uid);
      },
      [uid, options, secret],
    );
    return peer;
  }
  beforeAll(async () => void ([nobody, other] = await Promise.all([startAs(NOBODY), startAs(OTHER)])));
  afterAll(() => Promise.all([nobody.kill(), other.kill()]));

  const listen = async ({ engine }, where) => (await engine.listen(where, () => {})).address;
  const countLinks = async ({ engine }, address) => (await engine.connect(address)).stats().links.length;

  test.each(['127.0.0.1', '::1'])('a listener on %s admits its own user and root, and no other', async (host) => {
    const root = await startEngine(options);
    for (const [owner, stranger, uid] of [
      [nobody, other, OTHER],
      [other, nobody, NOBODY],
    ]) {
      const address = await owner.run(listen, { host });
      expect([await owner.run(countLinks, address), await countLinks({ engine: root }, address)]).toEqual([2, 2]);
      const error = await stranger.run(countLinks, address).catch((error) => error);
      expectFailures([error], 'ERR_AUTH', new RegExp(`uid ${uid}\\. .*secret.*insecure: true`));
    }
  });

  test('"insecure" admits anyone, and a secret whoever has it', async () => {
    expect(await other.run(countLinks, await nobody.run(listen, { insecure: true }))).toBe(2);
    const { address } = await (await startEngine({ secret })).listen({}, () => {});
    expect(await other.run(async ({ guarded }, to) => (await guarded.connect(to)).device, address)).toBe('tcp');
  });

  test("rank 0 refuses another user's rank, a rank refuses another user's rank 0, and the job goes on", async () => {
    const [zero, one] = await variablesFor(2);
    const waiting = other.run(join, { variables: zero });
    const refused = await nobody.run(join, { variables: one }).catch((error) => error);
    expectFailures([refused], 'ERR_AUTH', /one user.*uid 65534/);

    // Root would be admitted, so this refusal is its own.
    const wary = await join({ engine: await startEngine(), load: (name) => import(name) }, { variables: one }).catch(
      (error) => error,
    );
    expectFailures([wary], 'ERR_AUTH', new RegExp(`^Ranks .* one user.*uid ${OTHER}`));
    expect(await Promise.all([waiting, other.run(join, { variables: one })])).toEqual([
      [0, 2],
      [1, 2],
    ]);
  });
});

describe.runIf(HAS_USER_NAMESPACES)('in a user namespace', () => {
  const program = async ({ createEngine }) => {
    const engine = await createEngine({ devices: ['tcp'] });
    const { address } = await engine.listen({}, () => {});
    console.log(
      await engine.connect(address).then(
        () => 'admitted',
        ({ code, message }) => `${code} ${message}`,
      ),
    );
    await engine.close();
  };

  test.each([
    ['--map-user=1000', /^admitted$/],
    [`--map-user=${NOBODY}`, /^ERR_AUTH .*every unmapped user.*secret/],
    ['--user', /^ERR_AUTH .*every unmapped user.*secret/],
  ])('made with %s, the outcome for its own user is %s', async (flag, outcome) => {
    expect((await runProgram(program, undefined, { prefix: ['unshare', flag] })).stdout).toMatch(outcome);
  });
});
