import fc from 'fast-check';
import { expect, test } from 'vitest';
import { StreamChannel } from '../../../dist/shared/channel/channel.js';
import { Claim } from '../../../dist/shared/link/transport.js';
import { Block } from '../../../dist/shared/memory/block.js';
import { kindOf, lengthOf, subjectOf } from '../../../dist/shared/wire/fragment.js';
import { decodeFrame, encodeFrame } from '../../../dist/shared/wire/handshake.js';
import { isOpen, sealAsWritten } from '../../../dist/shared/wire/open-fragment.js';
import { KIND } from '../../support/raw-peer.js';
import { SEEDED } from '../../support/seed.js';
import { isPattern, MiB, pattern } from '../../support/tools.js';

const DIRT = 0xdd;

/** A transport in memory that is short of room, has dirty fragments, and cuts and seals them when it likes. */
class FakeTransport {
  inFlight = [];

  constructor({ slots, capacity, cut }) {
    Object.assign(this, { slots, capacity, cut });
  }

  hasRoom() {
    return this.inFlight.length < this.slots;
  }

  claim(_, wishBytes) {
    if (!this.hasRoom()) return undefined;
    const capacity = Math.min(wishBytes, this.capacity);
    this.block = new Block(Buffer.allocUnsafeSlow(16 + capacity).fill(DIRT).buffer);
    return new Claim(this.block, true, 0, capacity);
  }

  commit() {
    this.inFlight.push(this.block);
  }

  sealed() {}

  requestTurnEnd() {}

  finish() {
    this.finished = true;
  }

  async drop() {}

  /** False if there was nothing to deliver. */
  deliverTo({ listener }) {
    const block = this.inFlight.shift();
    if (!block) return false;
    if (isOpen(block.words, 0)) sealAsWritten(block, 0);
    const [kind, subject, length] = [kindOf, subjectOf, lengthOf].map((read) => read(block.words, 0));
    const cut = kind === KIND.data && this.cut < length ? this.cut : 0;
    if (cut > 0) listener.onFragment(kind, subject, block, 16, cut);
    listener.onFragment(kind, subject, block, 16 + cut, length - cut);
    if (kind === KIND.flushRequest) this.listener.onAcknowledged(subject);
    this.listener.onRoom();
    return true;
  }
}

const size = fc.oneof(
  { weight: 30, arbitrary: fc.nat(100) },
  { weight: 10, arbitrary: fc.nat(70_000) },
  { weight: 1, arbitrary: fc.integer({ min: MiB, max: 10 * MiB }) },
);
const stream = fc.nat(2);
const step = fc.oneof(
  {
    weight: 10,
    arbitrary: fc.record({
      does: fc.constantFrom('send', 'send', 'write'),
      stream,
      size,
      split: fc.option(fc.nat(200)),
    }),
  },
  { weight: 4, arbitrary: fc.record({ does: fc.constantFrom('pause', 'resume', 'listen', 'abort', 'flush'), stream }) },
  { weight: 5, arbitrary: fc.record({ does: fc.constantFrom('deliver', 'deliver', 'endTurn') }) },
);
const shape = fc.record({
  slots: fc.constantFrom(1, 3, 100),
  capacity: fc.constantFrom(2160, 65_648, 2 * MiB),
  cut: fc.nat(20).map((eighths) => 8 * eighths),
});

test('however a stream is cut, queued, paused or cancelled, exactly the accepted messages arrive, in order', async () => {
  const property = fc.asyncProperty(shape, fc.array(step, { maxLength: 80, size: 'max' }), async (shape, steps) => {
    const transports = [new FakeTransport(shape), new FakeTransport(shape)];
    const limits = { maxMessageBytes: 2 ** 30, maxQueuedBytes: 2 ** 30 };
    const [sender, receiver] = transports.map((transport, index) => new StreamChannel(transport, limits, index === 0));
    const flows = [0, 1, 2].map(() => ({ sent: [], received: [], controller: new AbortController() }));
    const flushes = [];
    const deliver = () =>
      [transports[0].deliverTo(transports[1]), transports[1].deliverTo(transports[0])].includes(true);
    const endTurn = () => transports.forEach(({ listener }) => listener.onTurnEnd());
    const listen = (id) => {
      if (flows[id].listening) return;
      flows[id].listening = true;
      if (id === 0) receiver.stream(id).onView((view) => flows[id].received.push(Buffer.from(view)));
      if (id === 1) receiver.stream(id).onMessage((message) => flows[id].received.push(message));
      if (id === 2)
        (async () => {
          for await (const message of receiver.stream(id)) flows[id].received.push(message);
        })();
    };

    for (const [seed, { does, stream: id, size, split }] of steps.entries()) {
      const flow = flows[id];
      if (does === 'send' || does === 'write') {
        const message = pattern(size, seed);
        const data = split === null ? message : [message.subarray(0, split), message.subarray(split)];
        const result = sender.stream(id)[does](data, { signal: flow.controller.signal });
        flow.sent.push(
          Promise.resolve(result).then(
            () => [{ size, seed }],
            () => [],
          ),
        );
      } else if (does === 'abort') {
        flow.controller.abort();
        flow.controller = new AbortController();
      } else if (does === 'flush') flushes.push(sender.stream(id).flush());
      else if (does === 'listen') listen(id);
      else if (does === 'deliver') await deliver();
      else if (does === 'endTurn') endTurn();
      else receiver.stream(id)[does]();
    }

    for (const id of flows.keys()) {
      listen(id);
      receiver.stream(id).resume();
    }
    sender.beginClose(1);
    for (let busy = true; busy;) {
      await new Promise(setImmediate);
      endTurn();
      for (busy = receiver.deferred.isBusy; deliver();) busy = true;
    }
    expect(transports.map(({ finished }) => finished)).toEqual([true, true]);
    await Promise.all(flushes);
    for (const { sent, received } of flows) {
      const expected = (await Promise.all(sent)).flat();
      expect(received.map(({ length }) => length)).toEqual(expected.map(({ size }) => size));
      expect(expected.filter(({ size, seed }, index) => !isPattern(received[index], size, seed))).toEqual([]);
    }
    const { messagesSent, bytesSent } = sender.stats();
    expect(receiver.stats()).toMatchObject({ messagesReceived: messagesSent, bytesReceived: bytesSent });
  });
  await fc.assert(property, SEEDED);
});

test('padding never carries what lay in a fragment before', () => {
  const property = fc.property(fc.array(fc.nat(3000), { minLength: 1, maxLength: 50 }), (sizes) => {
    const transport = new FakeTransport({ slots: Infinity, capacity: 2160, cut: 0 });
    const channel = new StreamChannel(transport, { maxMessageBytes: MiB, maxQueuedBytes: 0 }, true);
    for (const size of sizes) channel.stream().send(Buffer.alloc(size, 1));
    channel.onTurnEnd();
    const sent = Buffer.concat(
      transport.inFlight.map(({ bytes, words }) => bytes.subarray(16, 16 + lengthOf(words, 0))),
    );
    const expected = sizes.flatMap((size) => [
      Buffer.from(Uint32Array.of(size, 0).buffer),
      Buffer.alloc(size, 1),
      Buffer.alloc(-size & 7),
    ]);
    expect(sent.equals(Buffer.concat(expected))).toBe(true);
  });
  fc.assert(property, SEEDED);
});

test('a handshake frame is read back whole or not at all, and a damaged one throws ERR_PROTOCOL at worst', () => {
  const property = fc.property(
    fc.uint8Array({ maxLength: 4096 }),
    fc.string({ unit: 'grapheme' }),
    fc.nat(),
    fc.nat(255),
    (bytes, text, where, damage) => {
      const encoded = encodeFrame('request', { bytes, text });
      const at = where % encoded.length;
      expect(decodeFrame(encoded.subarray(0, at))).toBeUndefined();
      const decoded = decodeFrame(Buffer.concat([encoded, bytes]));
      expect([decoded.byteLength, decoded.text('text'), decoded.bytes('bytes', 0, 4096)]).toEqual([
        encoded.length,
        text,
        Buffer.from(bytes),
      ]);
      encoded[at] = damage;
      try {
        decodeFrame(encoded)?.bytes('bytes', 0, 4096);
      } catch (error) {
        expect(error.code).toBe('ERR_PROTOCOL');
      }
    },
  );
  fc.assert(property, SEEDED);
});
