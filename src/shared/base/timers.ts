// The engine's timers and clock. Test suites replace the global ones with fakes, under which it must still work.
import { performance } from 'node:perf_hooks';
import timers from 'node:timers';
import promises from 'node:timers/promises';

type Originals = readonly { methodName: string; original: unknown }[];

/** Where @sinonjs/fake-timers, which vitest and jest use too, keeps what it has replaced. Each fake has it as `clock`. */
interface FakeClock {
  readonly timersModuleMethods?: Originals;
  readonly timersPromisesModuleMethods?: Originals;
  readonly _nextTick?: typeof process.nextTick;
}

const clockOf = (method: unknown): FakeClock | undefined => (method as { clock?: FakeClock } | undefined)?.clock;

function withOriginals<T extends object>(module: T, originals: Originals = []): T {
  return { ...module, ...Object.fromEntries(originals.map(({ methodName, original }) => [methodName, original])) };
}

// Fakes that were installed before this import are in Node's modules too.
const clock = [timers.setTimeout, timers.clearTimeout, timers.setInterval, timers.clearInterval, timers.setImmediate]
  .map(clockOf)
  .find(Boolean);

export const { setTimeout, clearTimeout, setInterval, clearInterval, setImmediate } = withOriginals(
  timers,
  clock?.timersModuleMethods,
);
export const { setTimeout: sleep, setImmediate: nextTurn } = withOriginals(
  promises,
  clock?.timersPromisesModuleMethods,
);
export const nextTick = (clockOf(Reflect.get(process, 'nextTick'))?._nextTick ?? process.nextTick).bind(process);
export const monotonicMs = performance.now.bind(performance);

const resolved = Promise.resolve();

/** The global one has no module to take the real thing from. */
export function queueMicrotask(task: () => void): void {
  void resolved.then(task);
}
