// This file must not import shardwire at its top: the first test needs the fakes to come before it.
import timers from 'node:timers';
import promises from 'node:timers/promises';
import { expect, onTestFinished, test, vi } from 'vitest';

const TIMERS = ['setTimeout', 'clearTimeout', 'setInterval', 'clearInterval', 'setImmediate', 'clearImmediate'];

/** @sinonjs/fake-timers does this too, though vitest's copy of it does not. */
function fakeModules(clock) {
  const replace = (module, names, fakeOf) =>
    names.map((methodName) => {
      const original = module[methodName];
      module[methodName] = fakeOf(methodName);
      onTestFinished(() => void (module[methodName] = original));
      return { methodName, original };
    });
  const { timersModuleMethods, timersPromisesModuleMethods } = clock;
  clock.timersModuleMethods = replace(timers, TIMERS, (name) => globalThis[name]);
  clock.timersPromisesModuleMethods = replace(
    promises,
    ['setTimeout', 'setImmediate'],
    () => () => new Promise(() => {}),
  );
  onTestFinished(() => void Object.assign(clock, { timersModuleMethods, timersPromisesModuleMethods }));
}

test.each(['before', 'after'])('the engine works under fake timers installed %s its import', async () => {
  vi.useFakeTimers({ toFake: [...TIMERS, 'queueMicrotask', 'Date', 'performance', 'hrtime'] });
  onTestFinished(() => void vi.useRealTimers());
  fakeModules(setTimeout.clock);
  const { createEngine } = await import('shardwire');
  for (const options of [{ devices: ['shm'] }, { devices: ['udp'] }, { devices: ['tcp:lo', 'tcp:lo'], rails: 2 }]) {
    const engine = await createEngine(options);
    const { address } = await engine.listen({}, (accepted) => {
      accepted.stream().onMessage((message) => accepted.stream().send(message));
    });
    const stream = (await engine.connect(address)).stream();
    stream.send('ping');
    await stream.flush();
    expect(String(await new Promise((resolve) => stream.onMessage(resolve)))).toBe('ping');

    const undecided = await engine.listen({ decide: () => new Promise(() => {}) }, () => {});
    await expect(engine.connect(undecided.address, { timeoutMs: 10 })).rejects.toHaveProperty('code', 'ERR_TIMEOUT');
    await engine.close();
  }
});
