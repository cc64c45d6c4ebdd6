import { addon, checked } from '../../native/addon.js';
import { PATH_KEY_BYTES } from '../../wire/path-segment.js';
import { identityOf, nextGeneration } from '../../wire/segment.js';
import { closeEndpoint, type Device } from '../device.js';
import { checkInterface, networkInterfacePorts } from '../network-interface.js';
import { Door } from './door.js';
import { connectEndpoint, openEndpoint } from './endpoint.js';
import { Knocker } from './knocker.js';
import { UdpQueue } from './queue.js';

/**
 * Each link has a connected socket, so the kernel sorts datagrams to their shards and gives each link a buffer of its
 * own. On the listening side all of them are on the listener's port. The handshake's socket stays, as the lifeline.
 */
export const udp: Device = {
  kind: 'udp',
  probeBytes: 16 * 1024,
  takesSocket: false,
  offloadsBulk: true,
  // More than a link's budget holds.
  mostOvertaking: 16_384,
  ports: networkInterfacePorts,

  offer(meeting) {
    checkInterface(meeting);
    const generation = nextGeneration();
    const endpoint = openEndpoint(meeting.socket, identityOf(meeting.token, generation));
    let isTaken = false;
    return {
      fields: { generation },
      async complete(answer, ping) {
        endpoint.pathKey.set(answer.bytes('pathKey', PATH_KEY_BYTES));
        checked(addon.bindLike(endpoint.socket, endpoint.lifeline, false), 'bind a UDP socket');
        connectEndpoint(endpoint, 0);
        await new Knocker(endpoint, meeting.signal).getIn(ping);
        isTaken = true;
        return endpoint;
      },
      close: () => (isTaken ? undefined : closeEndpoint(endpoint)),
    };
  },

  listen: (socket, drops) => new Door(socket, drops),

  createQueue: (layout, context) => new UdpQueue(layout, context),
};
