import { networkInterfaces } from 'node:os';
import { ShardwireError } from '../base/errors.js';
import type { Meeting } from './device.js';

/** For a device that takes the handshake's route: throws unless that is through the interface that was named. */
export function checkInterface({ deviceName, localAddress }: Meeting): void {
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
