// The engine's timers and clock. Test suites replace the global ones with fakes, under which it must still work.
import { performance } from 'node:perf_hooks';
import timers from 'node:timers';
import promises from 'node:timers/promises';

export const { setTimeout, clearTimeout, setInterval, clearInterval, setImmediate } = timers;
export const { setTimeout: sleep, setImmediate: nextTurn } = promises;
export const monotonicMs = performance.now.bind(performance);

const resolved = Promise.resolve();

/** The global one has no module to take the real thing from. */
export function queueMicrotask(task: () => void): void {
  void resolved.then(task);
}
