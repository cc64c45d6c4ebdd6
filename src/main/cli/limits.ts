import { readFileSync } from 'node:fs';
import { hasAddon } from '../../shared/native/addon.js';

/** One of the system's limits, as this process finds it. */
export interface Limit {
  readonly name: string;
  readonly value: number | 'unlimited' | 'unknown';
  readonly unit: string;
  readonly isLow: boolean;
  readonly matters: string;
  readonly command: string;
}

const SOCKET_BUFFER_BYTES = 16 * 2 ** 20;

export function readLimits(): Limit[] {
  const descriptors = judge(16_384, {
    name: 'descriptors',
    value: valueIn('/proc/self/limits', /^Max open files +(\w+)/m),
    unit: 'open files',
    matters: 'A connection takes one or two.',
    command: 'ulimit -n 1048576 (may need root; Docker: --ulimit nofile=1048576)',
  });
  if (!hasAddon) return [descriptors];
  const socketBuffer = (name: string, matters: string): Limit =>
    judge(SOCKET_BUFFER_BYTES, {
      name: `net.core.${name}`,
      value: valueIn(`/proc/sys/net/core/${name}`, /^(\d+)/),
      unit: 'bytes',
      matters,
      command: `sudo sysctl -w net.core.${name}=${SOCKET_BUFFER_BYTES}`,
    });
  return [
    judge(256 * 2 ** 20, {
      name: 'locked memory',
      value: valueIn('/proc/self/limits', /^Max locked memory +(\w+)/m),
      unit: 'bytes',
      matters: 'With little of it, verbs copies large messages.',
      command: 'ulimit -l unlimited (may need root; Docker: --ulimit memlock=-1)',
    }),
    socketBuffer('rmem_max', "It caps what a peer's udp link has in flight."),
    socketBuffer('wmem_max', 'It caps what udp and sctp hand to the kernel at once.'),
    descriptors,
  ];
}

function judge(ample: number, limit: Omit<Limit, 'isLow'>): Limit {
  return { ...limit, isLow: typeof limit.value === 'number' && limit.value < ample };
}

function valueIn(file: string, pattern: RegExp): Limit['value'] {
  try {
    const text = pattern.exec(readFileSync(file, 'utf8'))?.[1] ?? 'unknown';
    return text === 'unlimited' || text === 'unknown' ? text : Number(text);
  } catch {
    // Older kernels show the sysctls of net.core in the first network namespace only.
    return 'unknown';
  }
}
