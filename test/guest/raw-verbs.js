// A queue pair without an engine, and the verbs device's messages as docs/wire-format.md has them.
import { randomBytes } from 'node:crypto';
import { onTestFinished } from 'vitest';
import { connectPair } from '../../dist/shared/devices/verbs/bring-up.js';
import { chooseLocalGid } from '../../dist/shared/devices/verbs/ports.js';
import { Requests } from '../../dist/shared/devices/verbs/requests.js';
import { describePort, resolvePath } from '../../dist/shared/devices/verbs/path.js';
import { verbs } from '../../dist/shared/native/verbs.js';
import { fragment, hello, KIND, RawSocket, PARAMETERS, u32 } from '../support/raw-peer.js';
import { sleep } from '../support/tools.js';

export const MESSAGE_TYPE = { piece: 1, heartbeat: 2, offer: 3, taken: 4, ask: 5, grant: 6, written: 7 };
export const OPCODE = { send: 2, read: 4 };
const SLOT_BYTES = 20_480;
const SEND_ID = 1 << 30;
const PLAIN_PATH = {
  dlid: 0,
  slid: 0,
  sl: 0,
  pkey: 0xffff,
  hopLimit: 64,
  flowLabel: 0,
  trafficClass: 0,
  packetLifetime: 0,
};

export const message = (type, body, key = 0) => Buffer.concat([u32(type, 0, 0, key), body]);

/** For one test. It has one send under way at a time, and never posts a receive again. */
export class RawPair {
  psn = 0x123456;
  #received = [];
  #sent = [];

  static async open(deviceName, receiveSlots) {
    const raw = new RawPair();
    raw.localGid = await chooseLocalGid({ deviceName, localAddress: '' });
    const { handle } = await verbs().openHca(raw.localGid.port.adapter, SLOT_BYTES, receiveSlots, 1, 256, true);
    raw.hca = handle;
    raw.sendAt = receiveSlots * SLOT_BYTES;
    raw.bytes = Buffer.from(verbs().viewSlots(handle));
    raw.pair = await verbs().createQueuePair(handle, true, 8, 0, 0);
    onTestFinished(() => raw.destroyPair().then(() => verbs().destroy(handle)));
    return raw;
  }

  async destroyPair() {
    if (this.pair) await verbs().destroy(this.pair.handle);
    this.pair = undefined;
  }

  async connect({ gid, mtuBytes, pair, psn }) {
    const path = await resolvePath({ findPath: async () => PLAIN_PATH }, this.localGid, { gid, mtuBytes, lid: 0 });
    await connectPair(this.pair, 'raw', path, {
      sendPsn: this.psn,
      receivePsn: psn,
      peerNumber: pair,
      usesWindows: true,
    });
  }

  /** These two resolve with the completion's status. */
  send(bytes) {
    this.bytes.set(bytes, this.sendAt);
    return this.#complete(new Requests().add(0, OPCODE.send, 0, this.sendAt, bytes.length));
  }

  read(address, key, length) {
    return this.#complete(new Requests().add(0, OPCODE.read, 0, this.sendAt, length).setRemote(address, key));
  }

  receive() {
    return this.#next(this.#received);
  }

  async receiveType(type) {
    for (;;) {
      const bytes = await this.receive();
      if (bytes.readUInt32LE(0) === type) return bytes;
    }
  }

  /** The connecting side's whole handshake, without a secret. */
  async handshake(address) {
    const socket = await RawSocket.connect(address);
    onTestFinished(() => void socket.socket.destroy());
    const token = randomBytes(16);
    await socket.ask(hello());
    await socket.ask({ type: 'request', ...PARAMETERS, devices: ['verbs'], peerTimeoutMs: 2000 });
    const own = { ...describePort(this.localGid), pair: this.pair.number, psn: this.psn, hasWindows: true };
    await this.connect(await socket.ask({ type: 'offer', device: 'verbs', token: token.toString('base64'), ...own }));
    await socket.ask({ type: 'ping' });
    for (const probe of [token, Buffer.alloc(16_384, token)])
      await this.send(message(MESSAGE_TYPE.piece, fragment(KIND.probe, 0, probe)));
    for (let probes = 0; probes < 2; probes++) await this.receiveType(MESSAGE_TYPE.piece);
    await this.send(message(MESSAGE_TYPE.piece, fragment(KIND.ready)));
    return this;
  }

  #complete(requests) {
    if (requests.post(this.pair.handle) < 0) throw new Error('The request was refused.');
    return this.#next(this.#sent);
  }

  async #next(list) {
    const words = new Int32Array(6);
    while (list.length === 0) {
      const [id, status, length] = verbs().poll(this.hca, words) === 1 ? words : [];
      if (id === undefined) await sleep(2);
      else if (id & SEND_ID) this.#sent.push(status);
      else this.#received.push(this.bytes.subarray(id * SLOT_BYTES, id * SLOT_BYTES + length));
    }
    return list.shift();
  }
}
