/*
 * A message of ibacm's protocol (<infiniband/acm.h>), in the host's byte order unless noted.
 *
 * Header                                        Each entry of a Resolve
 *   0  u8   version                               0  u32  flags
 *   1  u8   operation                             4  u16  type
 *   2  u8   status                                8       64 bytes: a name, an address or a path record
 *   3  u8   in counters: how many
 *   4  u8   in counters: of which endpoint
 *   6  u16  length; big-endian unless the operation is Resolve
 *   8  u64  transaction id
 */
import { isIPv4 } from 'node:net';
import { bytesOfGid, gidOfIp, readGid } from './gid.js';

export const ACM_HEADER_BYTES = 16;
const ENTRY_BYTES = 72;
const MAX_ENTRIES = 8;
const VERSION = 1;
const OPERATION_MASK = 0x0f;
const REPLY = 0x80;

const enum At {
  Version,
  Operation,
  Status,
  CounterCount,
  Endpoint,
  Length = 6,
  TransactionId = 8,
}

const enum EntryAt {
  Flags = 0,
  Type = 4,
  Info = 8,
}

export const enum AcmOperation {
  Resolve = 1,
  Counters = 2,
  Endpoints = 3,
}

export const enum AcmStatus {
  Done = 0,
  NoMemory = 1,
  Invalid = 2,
  NoData = 3,
  NotConnected = 5,
  TimedOut = 6,
  BadSource = 7,
  BadSourceType = 8,
  BadDestination = 9,
  BadDestinationType = 10,
}

export const enum EntryType {
  Name = 1,
  Ipv4 = 2,
  Ipv6 = 3,
  Path = 0x10,
}

export const enum EntryFlag {
  Source = 1,
  Destination = 2,
  /** Of a path in a reply: primary, for both directions and for connection management. */
  UsablePath = 0x2b,
  NoDelay = 1 << 30,
  QuerySa = 1 << 31,
}

export interface AcmEntry {
  readonly flags: number;
  readonly type: EntryType;
  readonly info: Buffer;
}

export function operationOf(header: Buffer): AcmOperation {
  return header[At.Operation] & OPERATION_MASK;
}

/** 0 asks about all of them. */
export function endpointOf(header: Buffer): number {
  return header[At.Endpoint];
}

/** Of the whole message. Undefined if no request starts like this. */
export function requestBytes(header: Buffer): number | undefined {
  const length =
    operationOf(header) === AcmOperation.Resolve ? header.readUInt16LE(At.Length) : header.readUInt16BE(At.Length);
  const count = (length - ACM_HEADER_BYTES) / ENTRY_BYTES;
  return header[At.Version] === VERSION && Number.isInteger(count) && count <= MAX_ENTRIES ? length : undefined;
}

export function readEntries(request: Buffer): AcmEntry[] {
  const entries: AcmEntry[] = [];
  for (let at = ACM_HEADER_BYTES; at < request.length; at += ENTRY_BYTES) {
    const flags = request.readInt32LE(at + EntryAt.Flags);
    entries.push({
      flags,
      type: request.readUInt16LE(at + EntryAt.Type),
      info: request.subarray(at + EntryAt.Info, at + ENTRY_BYTES),
    });
  }
  return entries;
}

/** Undefined unless the entry holds a name or an IP address. */
export function addressOf({ type, info }: AcmEntry): string | undefined {
  if (type === EntryType.Name) return info.toString().split('\0')[0];
  if (type === EntryType.Ipv4) return info.subarray(0, 4).join('.');
  return type === EntryType.Ipv6 ? readGid(info, 0) : undefined;
}

export function sourceEntry(address: string): AcmEntry {
  const flags = EntryFlag.Source;
  if (isIPv4(address)) return { flags, type: EntryType.Ipv4, info: Buffer.from(address.split('.').map(Number)) };
  if (gidOfIp(address)) return { flags, type: EntryType.Ipv6, info: bytesOfGid(address) };
  return { flags, type: EntryType.Name, info: Buffer.from(address).subarray(0, ENTRY_BYTES - EntryAt.Info - 1) };
}

export function encodeReply(request: Buffer, status: AcmStatus, body = Buffer.alloc(0)): Buffer {
  const reply = Buffer.concat([request.subarray(0, ACM_HEADER_BYTES), body]).fill(0, At.Status, At.TransactionId);
  reply[At.Version] = VERSION;
  reply[At.Operation] |= REPLY;
  reply[At.Status] = status;
  if (operationOf(request) === AcmOperation.Resolve) reply.writeUInt16LE(reply.length, At.Length);
  else reply.writeUInt16BE(reply.length, At.Length);
  return reply;
}

export function encodeEntries(request: Buffer, entries: readonly AcmEntry[]): Buffer {
  const body = Buffer.alloc(entries.length * ENTRY_BYTES);
  for (const [index, { flags, type, info }] of entries.entries()) {
    body.writeInt32LE(flags, index * ENTRY_BYTES + EntryAt.Flags);
    body.writeUInt16LE(type, index * ENTRY_BYTES + EntryAt.Type);
    body.set(info, index * ENTRY_BYTES + EntryAt.Info);
  }
  return encodeReply(request, AcmStatus.Done, body);
}

export function encodeCounters(request: Buffer, counters: readonly number[]): Buffer {
  const reply = encodeReply(
    request,
    AcmStatus.Done,
    Buffer.from(BigUint64Array.from(counters, BigInt).buffer).swap64(),
  );
  reply[At.CounterCount] = counters.length;
  return reply;
}
