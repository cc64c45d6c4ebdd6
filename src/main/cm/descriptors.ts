// With no descriptor left, libuv hangs up on a client without a word. So a listener stops a few short of that.
import type { Socket } from 'node:net';
import { ShardwireError } from '../../shared/base/errors.js';
import { addon } from '../../shared/native/addon.js';
import { encodeFrame } from '../../shared/wire/handshake.js';
import { descriptorOf } from './control-channel.js';

/** More than one answer takes. */
const SPARE_DESCRIPTORS = 8;
const CODE = 'ERR_NO_RESOURCES';
const REASON = 'The listener is out of file descriptors. Raise its limit with "ulimit -n".';

/** The kernel hands out the lowest number that is free. */
function isAmongLast(newest: number): boolean {
  return newest < 0 || newest >= addon.descriptorLimit() - SPARE_DESCRIPTORS;
}

/** For a socket that has just been accepted. Its descriptor is free again before the next is. */
export function refuseIfShort(socket: Socket): boolean {
  if (!isAmongLast(descriptorOf(socket))) return false;
  socket.on('error', () => undefined).write(encodeFrame('error', { code: CODE, reason: REASON }));
  socket.destroy();
  return true;
}

/** It looks for two: a shm answer frees its first again, so with one to go answers would creep into the spare ones. */
export function checkSpareDescriptors(open: number): void {
  const probes = [addon.duplicate(open), addon.duplicate(open)];
  for (const probe of probes) if (probe >= 0) addon.close(probe);
  if (probes.some(isAmongLast)) throw new ShardwireError(CODE, REASON);
}
