/* A GID is 16 bytes. Everywhere but on the wire it is text, in the one spelling that RFC 5952 gives an IPv6 address. */
import { isIPv4, isIPv6 } from 'node:net';

export const GID_BYTES = 16;
export const NO_GID = '::';
const MAPPED = '::ffff:';

/** Takes IPv6 notation, or 32 hex digits: in one piece, as two halves or as 16 pairs. Undefined for anything else. */
export function parseGid(text: string): string | undefined {
  if (isIPv6(text)) return text.includes('%') ? undefined : format(groupsOf(text));
  const isHex = /^(0x)?[\da-f]{16}(:(0x)?)?[\da-f]{16}$|^[\da-f]{2}(:[\da-f]{2}){15}$/i.test(text);
  return isHex ? readGid(Buffer.from(text.replace(/0x|:/gi, ''), 'hex'), 0) : undefined;
}

export function readGid(bytes: Buffer, at: number): string {
  return format(Array.from({ length: 8 }, (_, group) => bytes.readUInt16BE(at + 2 * group)));
}

export function bytesOfGid(gid: string): Buffer {
  const bytes = Buffer.alloc(GID_BYTES);
  for (const [index, group] of groupsOf(gid).entries()) bytes.writeUInt16BE(group, 2 * index);
  return bytes;
}

/** As RoCE makes one. Undefined if it is no IP address. */
export function gidOfIp(ip: string): string | undefined {
  if (isIPv4(ip)) return MAPPED + ip;
  return isIPv6(ip) ? parseGid(ip) : undefined;
}

export function isIpv4Gid(gid: string): boolean {
  return gid.includes('.');
}

function groupsOf(ipv6: string): number[] {
  const groups: number[] = [];
  let gap = -1;
  for (const part of ipv6.split(':')) {
    if (part === '') {
      gap = groups.length;
    } else if (part.includes('.')) {
      const [a, b, c, d] = part.split('.').map(Number);
      groups.push((a << 8) | b, (c << 8) | d);
    } else {
      groups.push(parseInt(part, 16));
    }
  }
  while (groups.length < 8) groups.splice(gap, 0, 0);
  return groups;
}

function format(groups: readonly number[]): string {
  let start = 0;
  let maxRun = 0;
  for (let index = 0, run = 0; index < 8; index++) {
    run = groups[index] === 0 ? run + 1 : 0;
    if (run > maxRun) [start, maxRun] = [index + 1 - run, run];
  }
  if (start === 0 && maxRun === 5 && groups[5] === 0xffff) {
    return MAPPED + [groups[6] >> 8, groups[6] & 0xff, groups[7] >> 8, groups[7] & 0xff].join('.');
  }
  const hex = (from: number, to: number): string =>
    groups
      .slice(from, to)
      .map((group) => group.toString(16))
      .join(':');
  return maxRun < 2 ? hex(0, 8) : `${hex(0, start)}::${hex(start + maxRun, 8)}`;
}
