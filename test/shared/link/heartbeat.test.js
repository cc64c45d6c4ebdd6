// Two shards' heartbeats in virtual time.
import fc from 'fast-check';
import { expect, test } from 'vitest';
import { HeartbeatMonitor } from '../../../dist/shared/link/heartbeat.js';
import { Layout } from '../../../dist/shared/memory/layout.js';
import { SEEDED } from '../../support/seed.js';

const TIMEOUT_MS = 2000;

function joinShards() {
  const sides = [0, 1].map(
    () => new HeartbeatMonitor(new Layout(Layout.allocate((layout) => new HeartbeatMonitor(layout)))),
  );
  const world = { nowMs: 0, heartbeats: 0, size: 0, lost: new Map(), isCut: () => false };
  world.resize = (size) => {
    for (const side of sides) {
      for (let link = size; link < world.size; link++) side.remove(link);
      for (let link = world.size; link < size; link++) {
        side.add(link, { ownMs: TIMEOUT_MS, peerMs: TIMEOUT_MS, bundle: 1 });
        side.heard(link);
      }
    }
    world.size = size;
  };
  world.run = (durationMs) => {
    for (const endMs = world.nowMs + durationMs; world.nowMs < endMs; world.nowMs += 100) {
      sides.forEach((side, index) =>
        side.sweep((world.nowMs * 1000) | 0, {
          heartbeatDue(link) {
            world.heartbeats++;
            if (!world.isCut(link)) sides[1 - index].heard(link);
          },
          onPeerTimeout(link) {
            side.remove(link);
            world.lost.set(link, world.nowMs);
          },
        }),
      );
    }
  };
  return world;
}

test('no link is lost as a bundle grows and shrinks', () => {
  const step = fc.tuple(fc.constantFrom(1, 127, 128, 511, 512, 700), fc.nat(4 * TIMEOUT_MS));
  fc.assert(
    fc.property(fc.array(step, { minLength: 2, maxLength: 5 }), (steps) => {
      const world = joinShards();
      for (const [size, durationMs] of steps) {
        world.resize(size);
        world.run(durationMs);
      }
      expect(world.lost.size).toBe(0);
    }),
    SEEDED,
  );
});

test('a large bundle beats rarely, loses a cut link within four timeouts, and a cut peer within one', () => {
  const world = joinShards();
  world.resize(1000);
  world.run(6 * TIMEOUT_MS);
  expect(world.heartbeats / 2 / 1000).toBeLessThan(2.5);

  let cutMs = world.nowMs;
  world.isCut = (link) => link === 5 || link === 999;
  world.run(5 * TIMEOUT_MS);
  expect([...world.lost.keys()].sort()).toEqual([5, 999]);
  expect(Math.max(...world.lost.values()) - cutMs).toBeLessThanOrEqual(4 * TIMEOUT_MS);

  cutMs = world.nowMs;
  world.isCut = () => true;
  world.run(2 * TIMEOUT_MS);
  expect(world.lost.size).toBe(1000);
  expect(Math.max(...world.lost.values()) - cutMs).toBeLessThanOrEqual(TIMEOUT_MS);
});
