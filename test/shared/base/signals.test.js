import { getEventListeners } from 'node:events';
import { joinGroup } from 'shardwire';
import { expect, onTestFinished, test, vi } from 'vitest';
import { within } from '../../../dist/shared/base/deadline.js';
import { startEngine } from '../../support/peer.js';

const CALLS = 50;
const times = (call) => Array.from({ length: CALLS }, (_, index) => call(index));
const listenersOf = (signal) => getEventListeners(signal, 'abort');

test('one signal serves many calls without a warning, and keeps nothing of those that have settled', async () => {
  const onWarning = vi.fn();
  process.on('warning', onWarning);
  onTestFinished(() => void process.off('warning', onWarning));
  const { signal } = new AbortController();
  const engine = await startEngine({ devices: ['tcp'] });
  const { address } = await engine.listen({}, () => {});

  const connecting = times(() => engine.connect(address, { signal }));
  expect(listenersOf(signal)).toHaveLength(1);
  const [connection] = await Promise.all(connecting);
  await Promise.all(times((id) => (connection.stream(id).send('x'), connection.stream(id).flush({ signal }))));
  expect(listenersOf(signal)).toEqual([]);
  await engine.close({ signal });
  expect(listenersOf(signal)).toEqual([]);
  expect(onWarning).not.toHaveBeenCalled();
});

test('its abort ends every call that still waits, even if another listener stops the event', async () => {
  const controller = new AbortController();
  const { signal } = controller;
  signal.addEventListener('abort', (event) => event.stopImmediatePropagation(), { once: true });
  const group = await joinGroup(await startEngine());
  const [served, ...waiting] = times((tag) => group.receive({ tag, signal }));
  await group.send(0, 0, 'x');
  await served;
  controller.abort('enough');
  for (const { reason } of await Promise.allSettled(waiting))
    expect(reason).toMatchObject({ name: 'AbortError', cause: 'enough' });
  expect(listenersOf(signal)).toEqual([]);
});

test('an abort between two waits of one call is not missed', async () => {
  const waiting = within({ signal: AbortSignal.abort() }, () => 'nothing', new Promise(() => {}));
  await expect(waiting).rejects.toHaveProperty('name', 'AbortError');
});
