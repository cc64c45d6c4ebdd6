// With no descriptor left, libuv closes accepted sockets silently. So a listener keeps a few in reserve.
import type { Socket } from 'node:net';
import { ShardwireError } from '../../shared/base/errors.js';
import { addon, hasAddon } from '../../shared/native/addon.js';
import { encodeFrame } from '../../shared/wire/handshake.js';
import { descriptorOf } from './control-channel.js';
import { INTERNAL_ERROR_ALERT } from './tls-errors.js';

/** More than answering one offer needs. */
const SPARE_DESCRIPTORS = 8;
const CODE = 'ERR_NO_RESOURCES';
const REASON = 'The listener is out of file descriptors. Raise its limit with "ulimit -n".';

/** The kernel hands out the lowest number that is free. */
function isAmongLast(newest: number): boolean {
  return newest < 0 || newest >= addon.descriptorLimit() - SPARE_DESCRIPTORS;
}

/** Refuses a newly accepted socket if descriptors are short. Its descriptor is freed before the next accept. */
export function refuseIfShort(socket: Socket, expectsTls: boolean): boolean {
  if (!hasAddon || !isAmongLast(descriptorOf(socket))) return false;
  const refusal = expectsTls ? INTERNAL_ERROR_ALERT : encodeFrame('error', { code: CODE, reason: REASON });
  socket.on('error', () => undefined).write(refusal);
  socket.destroy();
  return true;
}

/** Probes for two: a shm answer frees its first again, so with one probe answers would eat into the reserve. */
export function checkSpareDescriptors(open: number): void {
  if (!hasAddon) return;
  const probes = [addon.duplicate(open), addon.duplicate(open)];
  for (const probe of probes) if (probe >= 0) addon.close(probe);
  if (probes.some(isAmongLast)) throw new ShardwireError(CODE, REASON);
}
