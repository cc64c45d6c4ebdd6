// Test runners run code in a vm context, which has classes of its own.
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { runInNewContext } from 'node:vm';
import { joinGroup } from 'shardwire';
import { expect, onTestFinished, test } from 'vitest';
import { startEngine, withCode } from '../support/peer.js';

const foreign = runInNewContext;

test('bytes and options from another realm serve in a handshake and in a group', async () => {
  const secret = foreign('new Uint8Array(16).fill(7)');
  const [server, client] = await Promise.all([startEngine({ secret }), startEngine({ secret: Buffer.alloc(16, 7) })]);
  const decide = foreign('async ({ privateData }) => ({ accept: true, privateData: Uint8Array.from(privateData) })');
  const { address } = await server.listen({ decide }, () => {});
  const connection = await client.connect(address, foreign('({ privateData: Uint8Array.of(1, 2) })'));
  expect(connection.privateData).toEqual(Buffer.of(1, 2));

  const group = await joinGroup(client);
  await group.send(0, 0, foreign('Uint8Array.of(3)'));
  expect((await group.receive()).data).toEqual(Buffer.of(3));
  expect(await group.allGather(foreign('[Uint8Array.of(4), "A"]'))).toEqual([Buffer.of(4, 65)]);
});

test('an error from another realm is reported by its message', async () => {
  const errors = [];
  const note = ({ error }) => errors.push(error);
  subscribe('shardwire:accept:error', note);
  onTestFinished(() => void unsubscribe('shardwire:accept:error', note));
  const engine = await startEngine();
  const { address } = await engine.listen({ decide: foreign('() => { throw new Error("my bug") }') }, () => {});
  await expect(engine.connect(address)).rejects.toEqual(withCode('ERR_REJECTED'));
  expect(errors).toEqual([withCode('ERR_REJECTED', /failed: my bug$/)]);
});

test("a signal of another class, as a runner's DOM has, aborts a call", async () => {
  const signal = Object.assign(new EventTarget(), { aborted: false });
  const receiving = (await joinGroup(await startEngine())).receive({ signal });
  Object.assign(signal, { aborted: true, reason: 'enough' }).dispatchEvent(new Event('abort'));
  await expect(receiving).rejects.toMatchObject({ name: 'AbortError', cause: 'enough' });
});
