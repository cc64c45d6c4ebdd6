/* The management datagram that asks a subnet administrator for one path record, and its answer. Big-endian. */
import { decodeRecord, encodePath, PATH_RECORD_BYTES, type PathFields, type PathRecord } from './path-record.js';

const MAD_BYTES = 256;
/** Base version 1, the class of subnet administration in version 2, and the method Get. */
const GET = [1, 3, 2, 1];
const PATH_RECORD_ATTRIBUTE = 0x35;

const enum At {
  Status = 4,
  /** The low half of each. The kernel writes the high half of the id. */
  TransactionId = 12,
  Attribute = 16,
  Mask = 52,
  Record = 56,
}

export const enum SaStatus {
  Done = 0,
  Busy = 0x0001,
  NoResources = 0x0100,
  NoRecords = 0x0300,
  InvalidGid = 0x0500,
}

export function encodeGet(transactionId: number, fields: PathFields): Buffer {
  const { bytes, mask } = encodePath(fields);
  const mad = Buffer.alloc(MAD_BYTES);
  mad.set(GET);
  mad.writeUInt32BE(transactionId, At.TransactionId);
  mad.writeUInt16BE(PATH_RECORD_ATTRIBUTE, At.Attribute);
  mad.writeUInt32BE(mask, At.Mask);
  mad.set(bytes, At.Record);
  return mad;
}

export function transactionIdOf(mad: Buffer): number {
  return mad.readUInt32BE(At.TransactionId);
}

export function statusOf(mad: Buffer): SaStatus {
  return mad.readUInt16BE(At.Status);
}

export function recordOf(mad: Buffer): PathRecord {
  return decodeRecord(mad.subarray(At.Record, At.Record + PATH_RECORD_BYTES));
}
