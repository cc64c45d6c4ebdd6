import type { Device } from './device.js';
import { shm } from './shm/shm.js';
import { tcp } from './tcp/tcp.js';
import { udp } from './udp/udp.js';

const DEVICES: readonly Device[] = [shm, tcp, udp];

/** Every kind that `devices` may name. One that is not in this build is skipped, like one that the host lacks. */
export const DEVICE_KINDS: readonly string[] = ['shm', 'tcp', 'udp', 'verbs', 'verbs-ud', 'sctp'];
export const DEFAULT_DEVICES: readonly string[] = ['shm', 'verbs', 'tcp'];

export function findDevice(kind: string): Device | undefined {
  return DEVICES.find((device) => device.kind === kind);
}
