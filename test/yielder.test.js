import { expect, onTestFinished, test, vi } from 'vitest';
import { addon } from '../dist/shared/native/addon.js';
import { IdleStrategy } from '../dist/shared/shard/idle-strategy.js';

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
    while (!strategy.isDue(now, start)) pass(1);
    return (now - start) | 0;
  };
  const letsPeerAnswer = () => (yieldCore.mockClear(), strategy.letPeerAnswer(), yieldCore.mock.calls.length > 0);
  return { pass, yieldFor, pauseAfter, letsPeerAnswer, isDue: () => strategy.isDue(now, now) };
}

test('a yield of 1 ms or more pauses yields for as long', () => {
  expect([999, 1000, 5_000_000].map((us) => startStrategy().pauseAfter(us))).toEqual([0, 1000, 64_000]);
});

test('the pause doubles while such yields recur, up to 64 ms, and starts over after a quiet time', () => {
  const { pauseAfter, pass } = startStrategy();
  expect(Array.from({ length: 6 }, () => pauseAfter(4000) / 1000)).toEqual([4, 8, 16, 32, 64, 64]);
  pass(64_000);
  expect(pauseAfter(4000)).toBe(4000);
});

test('a peer on the same core is known by yields of 6 to 99 µs', () => {
  const { yieldFor, letsPeerAnswer } = startStrategy();
  expect([5, 6, 99, 100].map((us) => (yieldFor(us), letsPeerAnswer()))).toEqual([false, true, true, false]);
});

test('not even that peer is yielded to in a pause', () => {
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
