import { networkInterfaces } from 'node:os';
import { ShardwireError } from '../../base/errors.js';
import { addon, checked } from '../../native/addon.js';
import type { Device, Endpoint, Meeting } from '../device.js';
import { TcpQueue } from './queue.js';

/** The link is the handshake's own socket, so it takes the one route that is known to reach this peer. */
export const tcp: Device = {
  kind: 'tcp',
  probeBytes: 16 * 1024,
  takesSocket: true,
  offloadsBulk: true,

  offer(meeting) {
    checkInterface(meeting);
    return { fields: {}, complete: () => takeSocket(meeting), close: () => undefined };
  },

  answer(meeting) {
    checkInterface(meeting);
    return { fields: {}, endpoint: takeSocket(meeting) };
  },

  createQueue: (layout, context) => new TcpQueue(layout, context),
};

function checkInterface({ deviceName, localAddress }: Meeting): void {
  if (deviceName === undefined) return;
  const addresses = networkInterfaces()[deviceName];
  const own = localAddress.replace(/^::ffff:|%.*$/g, '');
  // A loopback interface answers for all of 127/8, but lists one address.
  if (addresses?.some(({ address, internal }) => address === own || (internal && own.startsWith('127.')))) return;
  const reason = addresses
    ? `the connection uses ${own}, which is not on`
    : 'there is no running network interface named';
  throw new ShardwireError('ERR_UNSUPPORTED', `${reason} ${deviceName}`);
}

function takeSocket({ socket }: Meeting): Endpoint {
  return { socket: checked(addon.duplicate(socket), 'take over the socket'), mappings: [] };
}
