import fc from 'fast-check';
import { expect, test } from 'vitest';
import { closeEndpoint } from '../../../../dist/shared/devices/device.js';
import { shm } from '../../../../dist/shared/devices/shm/shm.js';
import { Layout } from '../../../../dist/shared/memory/layout.js';
import { addon } from '../../../../dist/shared/native/addon.js';
import { MAX_PAYLOAD_BYTES, writeHeader } from '../../../../dist/shared/wire/fragment.js';
import { decodeFrame, encodeFrame } from '../../../../dist/shared/wire/handshake.js';
import { SEEDED } from '../../../support/seed.js';

const [DATA, BATCHED] = [1, 1];

/** A real link, whose writer, reading queue and releasing reader are stepped by hand. */
function openLink() {
  const setup = { token: Buffer.alloc(16) };
  const offer = shm.offer(setup);
  const ends = [
    shm
      .listen()
      .answer(setup, decodeFrame(encodeFrame('offer', offer.fields)))
      .complete(),
    offer.complete(),
  ];
  offer.close();
  const reported = [];
  const completions = {
    canReceive: () => true,
    received: (link, kind, subject, fragment, offset, length) => reported.push({ subject, offset, length }) > 0,
    lost: () => expect.unreachable('The link was lost.'),
    heard() {},
    acknowledged() {},
    roomMade() {},
  };
  const context = { poller: addon.createPoller(), completions, linger: { reset() {} } };
  const queue = shm.createQueue(new Layout(Layout.allocate((layout) => shm.createQueue(layout, context))), context);
  queue.attach(0, ends[1], { ownMs: 1000, peerMs: 1000 });
  const requests = { wantRoom() {}, wantHeartbeat: () => expect.unreachable('A bell has failed.') };
  return {
    txQueue: shm.openMemory(ends[0], requests).txQueue,
    rxQueue: shm.openMemory(ends[1], requests).rxQueue,
    take: () => (queue.poll(0, true), reported.shift()),
    wasRung: () => addon.receive(ends[0].socket, new Uint8Array(64), 0, 64) > 0,
    close: () => (ends.forEach(closeEndpoint), addon.close(context.poller)),
  };
}

test('a shm ring overwrites nothing unreleased, and a writer that it refuses is rung when there is room', () => {
  const eighths = fc.oneof(
    fc.nat(16),
    fc.nat(10_000),
    fc.integer({ min: 50_000, max: MAX_PAYLOAD_BYTES / 8 }),
    fc.constant(MAX_PAYLOAD_BYTES / 8),
  );
  const steps = fc.array(fc.tuple(eighths, fc.constantFrom(0, 0, 0, 1, 1, 3)), { maxLength: 100, size: 'max' });
  const property = fc.property(steps, (steps) => {
    const { txQueue, rxQueue, take, wasRung, close } = openLink();
    const unreleased = [];
    const release = () => {
      const { subject, offset, length } = take();
      expect([subject, length]).toEqual(unreleased.shift());
      const payload = rxQueue.blockOf(0, offset + length).bytes.subarray(offset, offset + length);
      expect(Buffer.alloc(length, subject).equals(payload)).toBe(true);
      rxQueue.release(0, offset + length);
    };
    for (const [index, [eighths, releases]] of steps.entries()) {
      const length = 8 * eighths;
      let claim;
      while (!(claim = txQueue.claim(length, length))) {
        do {
          expect(unreleased).not.toEqual([]);
          release();
        } while (!wasRung());
      }
      expect(claim.payloadCapacity).toBe(length);
      writeHeader(claim.block.words, claim.offset, DATA, index, length);
      claim.block.bytes.fill(index, claim.offset + 16, claim.offset + 16 + length);
      txQueue.commit(length, BATCHED);
      unreleased.push([index, length]);
      for (let count = Math.min(releases, unreleased.length); count > 0; count--) release();
    }
    while (unreleased.length > 0) release();
    expect(take()).toBeUndefined();
    close();
  });
  fc.assert(property, { ...SEEDED, numRuns: SEEDED.numRuns / 4 });
});
