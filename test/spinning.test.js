import { expect, onTestFinished, test, vi } from 'vitest';
import { readSettings } from '../dist/main/settings.js';
import { Doorbell } from '../dist/shared/memory/doorbell.js';
import { addon } from '../dist/shared/native/addon.js';
import { DutyCycle } from '../dist/shared/shard/duty-cycle.js';
import { elapsedUs } from '../dist/shared/link/time.js';

/** Gives a duty cycle one piece of work. Resolves with the times of its looks for more, once it goes to sleep. */
function pollsAfterWork(spinUs) {
  const doorbell = new Doorbell(addon.createDoorbell(), new Int32Array(new SharedArrayBuffer(4)));
  const looks = [];
  return new Promise((resolve) => {
    const duty = { spinUs, work: (now) => Number(looks.push(now) === 1), rest: () => (resolve(looks), true) };
    const cycle = new DutyCycle(duty, doorbell);
    onTestFinished(() => void (cycle.close(), addon.close(doorbell.fd)));
    cycle.keepAlive(true);
    cycle.kick();
  });
}

test('with spinUs 0 a thread looks once more after its work, and sleeps', async () => {
  expect(await pollsAfterWork(0)).toHaveLength(2);
});

test.each([50, 5000])('with spinUs %i it polls until that has passed, and no longer', async (spinUs) => {
  const [, ...looks] = await pollsAfterWork(spinUs);
  const pastTheEnd = looks.filter((now) => elapsedUs(now, looks[0]) >= spinUs);
  expect(pastTheEnd).toEqual([looks.at(-1)]);
});

/** The time spun before each yield, on a clock that moves by 1 µs for each reading and by `yieldUs` for each yield. */
async function spinsBetweenYields(yieldUs) {
  const spins = [];
  let [now, resumed] = [0, 0];
  onTestFinished(() => vi.restoreAllMocks());
  vi.spyOn(addon, 'nowUs').mockImplementation(() => ++now);
  vi.spyOn(addon, 'yieldCore').mockImplementation(() => {
    spins.push(now - resumed);
    resumed = now += yieldUs;
  });
  await pollsAfterWork(190);
  return spins;
}

test('it yields ever less often while nobody takes the core, down to every 40 µs', async () => {
  expect((await spinsBetweenYields(0)).slice(1)).toEqual([3, 5, 9, 17, 33, 42, 42]);
});

test('it yields after every round while another thread wants the core', async () => {
  expect(new Set((await spinsBetweenYields(20)).slice(1))).toEqual(new Set([3]));
});

test('spinUs is 50 by default', () => {
  expect(readSettings().spinUs).toBe(50);
});
