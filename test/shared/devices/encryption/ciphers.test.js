import { createCipheriv, createDecipheriv, createHmac, randomBytes } from 'node:crypto';
import fc from 'fast-check';
import { describe, expect, test } from 'vitest';
import { ReplayWindows } from '../../../../dist/shared/devices/encryption/replay-windows.js';
import { StreamCiphers } from '../../../../dist/shared/devices/encryption/stream-ciphers.js';
import { Block } from '../../../../dist/shared/memory/block.js';
import { Layout } from '../../../../dist/shared/memory/layout.js';
import { addon } from '../../../../dist/shared/native/addon.js';
import { portable } from '../../../../dist/shared/native/portable.js';
import { startEngine } from '../../../support/peer.js';
import { fragment, KIND, PARAMETERS, RawSocket, record, u32, u64 } from '../../../support/raw-peer.js';
import { echo } from '../../../support/tools.js';

const hex = (text) => Buffer.from(text.replace(/\s/g, ''), 'hex');
const inLayout = (create) => create(new Layout(Layout.allocate(create)));

/** Written from docs/wire-format.md, with node:crypto. */
function cipherFor(create, secret, counter, recordsPerKey) {
  const extracted = createHmac('sha256', '').update(secret).digest();
  const key = createHmac('sha256', extracted)
    .update(`shardwire key ${Math.floor(counter / recordsPerKey)}\x01`)
    .digest();
  const nonce = key.subarray(16, 28);
  nonce.writeBigUInt64BE(nonce.readBigUInt64BE(4) ^ BigInt(counter), 4);
  return create('aes-128-gcm', key.subarray(0, 16), nonce);
}

function encrypt(secret, counter, plaintext, recordsPerKey) {
  const header = Buffer.concat([u32(plaintext.length, counter), u64(counter)]);
  const cipher = cipherFor(createCipheriv, secret, counter, recordsPerKey).setAAD(header);
  return Buffer.concat([header, cipher.update(plaintext), cipher.final(), cipher.getAuthTag()]);
}

describe('known answers', () => {
  // From NIST's gcmEncryptExtIV128.rsp: 96-bit IV, 128 bits each of plaintext and of additional data, count 0.
  const NIST = {
    key: 'c939cc13397c1d37de6ae0e1cb7c423c b3d8cc017cbb89b39e0f67e2',
    plaintext: 'c3b3c41f113a31b73d9a5cd432103069',
    record: '24825602bd12a984e0092d3e448eda5f 93fe7d9e9bfd10348a5606e5cafa7354 0032a1dc85f1c9786925a2e71d8272dd',
  };

  describe.each([
    ['the addon', addon],
    ['node:crypto', portable],
  ])('by %s', (_, { encrypt, decrypt }) => {
    test.each([0, 1, 2 ** 52 + 0x0102_0304])("NIST's, with the counter %i taken out of the IV", (counter) => {
      const key = hex(NIST.key);
      key.writeBigUInt64BE(key.readBigUInt64BE(20) ^ BigInt(counter), 20);
      const made = hex(NIST.record).fill(0, 16);
      encrypt(key, 0, counter, made, 0, hex(NIST.plaintext), 0, 16);
      expect(made).toEqual(hex(NIST.record));
      expect([decrypt(key, 0, counter, made, 0, made, 16, 16), made.subarray(16, 32)]).toEqual([
        true,
        hex(NIST.plaintext),
      ]);
    });

    test('a change to any bit is found, and leaves no plaintext', () => {
      for (let bit = 0; bit < 8 * 48; bit++) {
        const [changed, plaintext] = [hex(NIST.record), Buffer.alloc(16, 1)];
        changed[bit >> 3] ^= 1 << (bit & 7);
        expect([decrypt(hex(NIST.key), 0, 0, changed, 0, plaintext, 0, 16), plaintext]).toEqual([
          false,
          Buffer.alloc(16),
        ]);
      }
    });
  });

  test('the addon checks every range', () => {
    const [key, made, plaintext] = [hex(NIST.key), hex(NIST.record), hex(NIST.plaintext)];
    for (const crypt of [addon.encrypt, addon.decrypt]) {
      expect(() => crypt(key, 1, 0, made, 0, plaintext, 0, 16)).toThrow(/outside/);
      expect(() => crypt(key, 0, 0, made, 1, plaintext, 0, 16)).toThrow(/outside/);
      expect(() => crypt(key, 0, 0, made, 0, plaintext, 1, 16)).toThrow(/outside/);
      expect(() => crypt(key, 0, 0, made, 0, made, 8, 16)).toThrow(/overlap/);
      expect(() => crypt(key, 0, -1, made, 0, plaintext, 0, 16)).toThrow(/out of range/);
    }
  });

  test('a peer written from the manual alone exchanges messages across changes of key', async () => {
    const [secret, recordsPerKey, token] = ['sixteen bytes ok', 16, randomBytes(16)];
    const { address } = await (await startEngine({ secret })).listen({}, (connection) => echo(connection.stream()));
    const raw = await (await RawSocket.connect(address)).startTls(secret);
    await raw.ask({ type: 'request', ...PARAMETERS, recordsPerKey });
    await raw.ask({ type: 'offer', device: 'tcp', token: token.toString('base64') });
    const [own, theirs] = ['connector', 'listener'].map((side) =>
      raw.tls.exportKeyingMaterial(32, 'EXPERIMENTAL shardwire', Buffer.concat([token, Buffer.from(side)])),
    );
    raw.leaveTls();
    let [sent, received] = [0, 0];
    const send = (bytes) => {
      for (let at = 0; at < bytes.length; at += 16_384)
        raw.write(encrypt(own, sent++, bytes.subarray(at, at + 16_384), recordsPerKey));
    };
    const expectNext = async (bytes) => {
      for (let plaintext = Buffer.alloc(0); !plaintext.includes(bytes); received++) {
        const header = await raw.read(16);
        expect(header.subarray(2)).toEqual(Buffer.concat([Buffer.alloc(2), u32(received), u64(received)]));
        const cipher = cipherFor(createDecipheriv, theirs, received, recordsPerKey).setAAD(header);
        plaintext = Buffer.concat([plaintext, cipher.update(await raw.read(header.readUInt16LE(0)))]);
        cipher.setAuthTag(await raw.read(16)).final();
      }
    };
    send(Buffer.concat([fragment(KIND.probe, 0, token), fragment(KIND.probe, 0, Buffer.alloc(16_384, token))]));
    await expectNext(Buffer.alloc(16_384, token));
    send(fragment(KIND.ready));
    for (let count = 0; count < 3 * recordsPerKey; count++) {
      send(fragment(KIND.data, 0, record(`message ${count}`)));
      await expectNext(record(`message ${count}`));
    }
  });
});

describe('records in streams', () => {
  /** Link 0 sends to link 1. */
  function startPair() {
    const ciphers = inLayout((layout) => new StreamCiphers(layout, 2));
    const [forth, back] = [randomBytes(32), randomBytes(32)];
    ciphers.attach(0, { send: forth, receive: back, recordsPerKey: 16 });
    ciphers.attach(1, { send: back, receive: forth, recordsPerKey: 16 });
    const make = (stream) => {
      const block = new Block(new ArrayBuffer(40));
      ciphers.encrypt(0, block, 0, Buffer.alloc(8), 0, 8, stream);
      return block;
    };
    return { ciphers, make, take: (block, link = 1) => ciphers.decrypt(link, block, 0, Buffer.alloc(8), 0) };
  }

  test('one stream may overtake another by several keys, but only its next record is taken', () => {
    const { make, take } = startPair();
    const [early, second] = [make(0), make(0)];
    expect(Array.from({ length: 40 }, () => take(make(1)))).toEqual(Array(40).fill(true));
    expect([take(second), take(early, 0), take(early), take(early), take(second)]).toEqual([
      false,
      false,
      true,
      false,
      true,
    ]);
  });

  test('a record that was not sent gives up its place, and not its counter', () => {
    const { ciphers, make, take } = startPair();
    const unsent = make(0);
    ciphers.retract(0, 0);
    const sent = make(0);
    expect([unsent, sent].map(({ quads }) => quads[1])).toEqual([0n, 1n]);
    expect(take(sent)).toBe(true);
  });

  test('a link that is detached has no keys', () => {
    const { ciphers, make } = startPair();
    ciphers.detach(0);
    expect(() => make(0)).toThrow(/no keys/);
  });
});

test('a replay window takes no counter twice, and every new one among the latest 992', () => {
  const windows = inLayout((layout) => new ReplayWindows(layout));
  const steps = fc.array(fc.oneof(fc.integer({ min: -40, max: 40 }), fc.integer({ min: -1100, max: 2100 })), {
    size: 'large',
  });
  fc.assert(
    fc.property(fc.constantFrom(0, 2 ** 32 - 50, 2 ** 51), steps, (start, steps) => {
      const taken = new Set();
      let highest = start;
      windows.reset(3);
      for (const counter of steps.values()) {
        const next = Math.max(highest + counter, 0);
        const isNew = windows.tryAdd(3, next);
        if (taken.has(next) || next > highest - 992) expect(isNew).toBe(!taken.has(next));
        taken.add(next);
        highest = Math.max(highest, next);
      }
    }),
  );
});
