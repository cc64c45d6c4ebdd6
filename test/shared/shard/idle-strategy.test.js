import { expect, onTestFinished, test, vi } from 'vitest';
import { addon } from '../../../dist/shared/native/addon.js';
import { IdleStrategy } from '../../../dist/shared/shard/idle-strategy.js';

/** On a clock that is about to wrap, and moves only when told to. */
function startStrategy() {
  const strategy = new IdleStrategy();
  let [now, yieldUs] = [2 ** 31 - 20_000, 0];
  const pass = (us) => void (now = (now + us) | 0);
  onTestFinished(() => vi.restoreAllMocks());
  vi.spyOn(addon, 'nowUs').mockImplementation(() => now);
  const yieldCore = vi.spyOn(addon, 'yieldCore').mockImplementation(() => pass(yieldUs));
  const yieldFor = (us) => ((yieldUs = us), strategy.yieldCore());
  /** Also waits for its end. */
  const pauseAfter = (us) => {
    const start = yieldFor(us);
    while (!strategy.isDue(now, start)) pass(1000);
    return (now - start) | 0;
  };
  const letsPeerAnswer = () => (yieldCore.mockClear(), strategy.letPeerAnswer(), yieldCore.mock.calls.length > 0);
  return { pass, yieldFor, pauseAfter, letsPeerAnswer, isDue: () => strategy.isDue(now, now) };
}

test('a pause in yielding stays short, however long and often the thread has lost its core', () => {
  const { pauseAfter } = startStrategy();
  const pausesUs = [5_000_000, ...Array(8).fill(4000)].map(pauseAfter);
  expect(Math.min(...pausesUs)).toBeGreaterThan(0);
  expect(Math.max(...pausesUs)).toBeLessThan(500_000);
});

test('not even a peer on the same core is yielded to in a pause', () => {
  const { yieldFor, letsPeerAnswer, pass } = startStrategy();
  [20, 4000].forEach(yieldFor);
  expect(letsPeerAnswer()).toBe(false);
  pass(4000);
  expect(letsPeerAnswer()).toBe(true);
});

test('a pause does not return when the clock has gone round', () => {
  const { yieldFor, isDue, pass } = startStrategy();
  yieldFor(4000);
  expect([0, 8000, 2 ** 32 - 8000].map((us) => (pass(us), isDue()))).toEqual([false, true, true]);
});
