import { randomBytes } from 'node:crypto';
import { constants } from 'node:os';
import { protocolError, ShardwireError } from '../../base/errors.js';
import { addon, checked, WOULD_BLOCK } from '../../native/addon.js';
import { RING_BYTES } from '../../wire/shm-ring.js';
import { closeEndpoint, type Device, type Endpoint } from '../device.js';
import { MappedRing } from './mapped-ring.js';
import { ShmQueue } from './queue.js';
import { RingInlet } from './ring-inlet.js';
import { RingOutlet } from './ring-outlet.js';

const NAME_BYTES = 16;
/** Anyone on the host can connect to the socket first, but no more than its backlog holds. */
const MOST_CALLERS = 32;

/**
 * The connecting side listens on a local socket with a random name. The other side connects, and sends the token and
 * a sealed file with both rings. The handshake orders these steps, so none of them waits. The socket then stays, as
 * the link's doorbell and to show the peer's death.
 */
export const shm: Device = {
  kind: 'shm',
  probeBytes: 16 * 1024,
  takesSocket: false,
  offloadsBulk: false,

  offer({ token }) {
    const name = randomBytes(NAME_BYTES);
    const listening = checked(addon.listenLocal(socketName(name)), 'listen on a local socket');
    return { fields: { name }, complete: () => acceptPeer(listening, token), close: () => addon.close(listening) };
  },

  answer({ token }, offer) {
    const socket = addon.connectLocal(socketName(offer.bytes('name', NAME_BYTES)));
    if (socket === -constants.errno.ECONNREFUSED) throw unusable('are on different hosts, or in different containers');
    checked(socket, 'connect to a local socket');
    const endpoint = { socket, mappings: [] };
    try {
      if (!addon.peerIsSameUser(socket)) throw unusable('belong to different users');
      withFile(checked(addon.createSharedFile(2 * RING_BYTES), 'create shared memory'), (file) => {
        mapRings(endpoint, file, [RING_BYTES, 0]);
        checked(addon.sendDescriptor(socket, file, token), 'pass shared memory to the peer');
      });
    } catch (error) {
      closeEndpoint(endpoint);
      throw error;
    }
    return { fields: {}, endpoint };
  },

  createQueue: (layout, context) => new ShmQueue(layout, context),

  openMemory({ socket, mappings: [outbound, inbound] }, wantRoom) {
    return {
      outlet: new RingOutlet(new MappedRing(outbound, socket), wantRoom),
      inlet: new RingInlet(new MappedRing(inbound, socket)),
    };
  },
};

function socketName(name: Buffer): string {
  return `shardwire-${name.toString('hex')}`;
}

function unusable(why: string): ShardwireError {
  return new ShardwireError('ERR_UNSUPPORTED', `the two processes ${why}`);
}

function acceptPeer(listening: number, token: Buffer): Endpoint {
  let failure: unknown = unusable('did not meet on the local socket');
  for (let caller = 0; caller < MOST_CALLERS; caller++) {
    const socket = addon.acceptLocal(listening);
    if (socket === WOULD_BLOCK) break;
    const endpoint = { socket: checked(socket, 'accept on a local socket'), mappings: [] };
    try {
      if (!addon.peerIsSameUser(socket)) throw unusable('belong to different users');
      const note = Buffer.alloc(token.length);
      withFile(checked(addon.receiveDescriptor(socket, note), 'receive shared memory'), (file) => {
        if (!note.equals(token)) throw protocolError('another process answered on the local socket');
        mapRings(endpoint, file, [0, RING_BYTES]);
      });
      return endpoint;
    } catch (error) {
      closeEndpoint(endpoint);
      failure = error;
    }
  }
  throw failure;
}

function withFile(file: number, use: (file: number) => void): void {
  try {
    use(file);
  } finally {
    addon.close(file);
  }
}

/** `offsets`: of the outbound ring, then the inbound one. */
function mapRings({ mappings }: { mappings: number[] }, file: number, offsets: readonly number[]): void {
  for (const offset of offsets) mappings.push(checked(addon.map(file, offset, RING_BYTES), 'map shared memory'));
}
