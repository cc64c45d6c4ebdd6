// Who may connect without a secret, where the kernel cannot be asked.
// @module-tag slow
import { once } from 'node:events';
import { chmodSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { tmpdir } from 'node:os';
import { join as joinPath } from 'node:path';
import { describe, expect, onTestFinished, test } from 'vitest';
import { NO_ADDON_FLAGS } from '../../support/addon.js';
import { startEngine, startPeer, withCode } from '../../support/peer.js';
import { expectFailures, join, variablesFor } from '../../support/ranks.js';
import { hello, RawSocket } from '../../support/raw-peer.js';
import { until } from '../../support/tools.js';

const startBarePeer = (prefix = []) => startPeer(prefix, NO_ADDON_FLAGS);
const deviceTo = async ({ createEngine }, address) => (await (await createEngine()).connect(address)).device;

function temporaryFolder() {
  const folder = mkdtempSync(joinPath(tmpdir(), 'shardwire-'));
  chmodSync(folder, 0o1777);
  onTestFinished(() => rmSync(folder, { recursive: true }));
  return folder;
}

test('its own user is admitted whatever its TMPDIR, and no file is left', async () => {
  const folder = temporaryFolder();
  const { address } = await startBarePeer(['env', `TMPDIR=${folder}`]).listen();
  expect(await startPeer(['env', '-u', 'TMPDIR']).run(deviceTo, address)).toBe('tcp');
  expect(readdirSync(folder)).toEqual([]);
});

test('a client that hangs up at the challenge leaves no file', async () => {
  const folder = temporaryFolder();
  const raw = await RawSocket.connect((await startBarePeer(['env', `TMPDIR=${folder}`]).listen()).address);
  expect(await raw.ask(hello())).toMatchObject({ type: 'challenge' });
  expect(readdirSync(folder)).toHaveLength(1);
  raw.socket.destroy();
  await until(() => readdirSync(folder).length === 0);
});

test('a wrong proof is refused', async () => {
  const { address } = await startBarePeer().listen();
  const raw = await RawSocket.connect(address);
  await raw.ask(hello());
  const proof = Buffer.alloc(32).toString('base64');
  expect(await raw.ask({ type: 'proof', proof })).toMatchObject({ type: 'error', code: 'ERR_AUTH' });
});

test('a proof does not pass through a relay', async () => {
  const [host, port] = (await startBarePeer().listen()).address.split(':');
  const relay = createServer((near) => {
    const far = connect(port, host);
    for (const socket of [near, far]) socket.on('error', () => {});
    near.pipe(far).pipe(near);
  });
  onTestFinished(() => void relay.close());
  await once(relay.listen(0, host), 'listening');
  const connecting = (await startEngine()).connect(`${host}:${relay.address().port}`);
  await expect(connecting).rejects.toEqual(withCode('ERR_AUTH', /another connection.*secret/));
});

describe.runIf(process.geteuid() === 0)('between users', () => {
  /** It loads all that it needs first, and then loses the right to read every file. */
  async function startAs(uid) {
    const peer = startBarePeer();
    await peer.run(async (context, uid) => {
      await context.load('shardwire');
      context.engine = await context.createEngine();
      process.setuid(uid);
    }, uid);
    return peer;
  }

  test('a listener admits its own user and root, and no other', async () => {
    const [owner, same, stranger] = await Promise.all([1001, 1001, 1002].map(startAs));
    const { address } = await owner.listen();
    expect([await same.run(deviceTo, address), await startBarePeer().run(deviceTo, address)]).toEqual(['tcp', 'tcp']);
    const refused = await stranger.run(deviceTo, address).catch((error) => error);
    expectFailures([refused], 'ERR_AUTH', /cannot read this user's token.*secret/);
  });

  test("rank 0 refuses another user's rank, a rank refuses another user's rank 0, and the job goes on", async () => {
    const [zero, one] = await variablesFor(2);
    const [owner, same, stranger] = await Promise.all([1001, 1001, 1002].map(startAs));
    const waiting = owner.run(join, { variables: zero });
    // Root can read rank 0's token, so that refusal is its own.
    for (const peer of [stranger, startBarePeer()])
      expectFailures([await peer.run(join, { variables: one }).catch((error) => error)], 'ERR_AUTH', /one user.*token/);
    expect(await Promise.all([waiting, same.run(join, { variables: one })])).toEqual([
      [0, 2],
      [1, 2],
    ]);
  });
});
