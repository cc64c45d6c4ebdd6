import { hasAddon } from '../native/addon.js';
import type { Device } from './device.js';
import { withoutAddon } from './net/net.js';
import { sctp } from './sctp/sctp.js';
import { shm } from './shm/shm.js';
import { shmCopy } from './shm-copy/shm-copy.js';
import { tcp } from './tcp/tcp.js';
import { udp } from './udp/udp.js';
import { verbs } from './verbs/verbs.js';
import { verbsUd } from './verbs/verbs-ud.js';

/** Every device. A new one implements `Device` and is added here. */
const DEVICES: readonly Device[] = [shm, tcp, udp, verbs, verbsUd, sctp].map((device) =>
  hasAddon ? device : withoutAddon(device),
);

export const DEVICE_KINDS: readonly string[] = DEVICES.map(({ kind }) => kind);
export const DEFAULT_DEVICES: readonly string[] = ['shm', 'verbs', 'tcp'];

export { bondOf } from './bond/bond.js';
export { BondQueue } from './bond/queue.js';
export { NetLink } from './net/link.js';

export function findDevice(kind: string): Device | undefined {
  return [...DEVICES, shmCopy].find((device) => device.kind === kind);
}

/** What stands for a device, in order, where the handshake runs on a Unix socket. */
export function overUnixSocket(device: Device): Device[] {
  if (device === shm) return [shm, shmCopy];
  return device.kind === tcp.kind || device.kind === shm.kind ? [device] : [];
}
