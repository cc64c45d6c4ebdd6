/*
 * A group's messages travel on the engine's own streams, here counted from 0. Each begins with an envelope:
 *
 *   0  u32  tag
 *   4  u32  0
 *
 * On the stream of grants, the tag is the stream whose credit is returned, and the body is a u64 of bytes.
 */
import { protocolError } from '../base/errors.js';

export const MAX_RANKS = 16_384;
export const LAST_TAG = 2 ** 32 - 1;
export const ENVELOPE_BYTES = 8;

/** A prime, so that tags that are round numbers do not all share one stream. */
const TAG_STREAMS = 17;
export const COLLECTIVE_STREAM = TAG_STREAMS;
export const GRANT_STREAM = TAG_STREAMS + 1;
export const GROUP_STREAMS = TAG_STREAMS + 2;

/** A message may start while less than this is outstanding on its stream, so that one of any size can. */
export const UNMATCHED_WINDOW_BYTES = 8 * 1024 * 1024;
const MESSAGE_OVERHEAD_BYTES = 64;
const GRANT_BYTES = 8;

export function streamOfTag(tag: number): number {
  return tag % TAG_STREAMS;
}

export function chargeFor(bodyBytes: number): number {
  return bodyBytes + MESSAGE_OVERHEAD_BYTES;
}

export function writeEnvelope(tag: number): Buffer {
  const envelope = Buffer.allocUnsafe(ENVELOPE_BYTES);
  envelope.writeUInt32LE(tag, 0);
  envelope.writeUInt32LE(0, 4);
  return envelope;
}

export function readEnvelope(message: Buffer): { tag: number; body: Buffer } {
  if (message.length < ENVELOPE_BYTES) throw protocolError("a group's message has no envelope");
  return { tag: message.readUInt32LE(0), body: message.subarray(ENVELOPE_BYTES) };
}

export function writeGrant(byteCount: number): Buffer {
  const body = Buffer.alloc(GRANT_BYTES);
  body.writeBigUInt64LE(BigInt(byteCount));
  return body;
}

export function readGrant(body: Buffer): number {
  if (body.length !== GRANT_BYTES) throw protocolError("a group's grant is malformed");
  return Number(body.readBigUInt64LE());
}

export const COLLECTIVES = ['barrier', 'broadcast', 'allGather', 'openPort', 'accept', 'connect'] as const;
export type Collective = (typeof COLLECTIVES)[number];

/** From the top: 13 bits of how many collectives came before, 3 for which one it is, 16 for its root. */
export function collectiveTag(ordinal: number, kind: Collective, root: number): number {
  return (ordinal % 2 ** 13) * 2 ** 19 + COLLECTIVES.indexOf(kind) * 2 ** 16 + root;
}

export function describeCollective(tag: number): string {
  const kind = COLLECTIVES.at((tag >>> 16) & 7) ?? 'an unknown collective';
  return `${kind}(${kind === 'broadcast' ? tag & 0xffff : ''}) as collective ${tag >>> 19}`;
}

/*
 * The body of an allGather is a run of blocks:
 *
 *   0  u32  length
 *   4  u32  0
 *   8       the bytes, padded to a multiple of 8
 */
const BLOCK_HEADER_BYTES = 8;
const PADDING = Buffer.alloc(7);

export function writeBlocks(blocks: readonly Buffer[]): Buffer[] {
  return blocks.flatMap((block) => {
    const header = Buffer.alloc(BLOCK_HEADER_BYTES);
    header.writeUInt32LE(block.length);
    return [header, block, PADDING.subarray(0, -block.length & 7)];
  });
}

export function readBlocks(body: Buffer, count: number): Buffer[] {
  const blocks = [];
  let at = 0;
  while (blocks.length < count && at + BLOCK_HEADER_BYTES <= body.length) {
    const start = at + BLOCK_HEADER_BYTES;
    const length = body.readUInt32LE(at);
    blocks.push(body.subarray(start, start + length));
    at = start + length + (-length & 7);
  }
  if (blocks.length !== count || at !== body.length) throw protocolError(`an allGather does not hold ${count} blocks`);
  return blocks;
}
