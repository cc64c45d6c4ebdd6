/*
 * A frame of the handshake.
 *
 *   0  4 bytes  "SWIR"
 *   4  u32      length of the body, little-endian
 *   8           a JSON object in UTF-8, with a `type`. Fields that the reader does not know are ignored.
 */
import { isUint8Array } from 'node:util/types';
import { isObject } from '../base/checks.js';
import { protocolError } from '../base/errors.js';

export const PROTOCOL_VERSION = 2;
/** The protocol's name in TLS (ALPN). */
export const PROTOCOL_NAME = `shardwire/${PROTOCOL_VERSION}`;
/** A bit for each optional feature. A connection has those that both sides name. */
export const FEATURES = 0;
export const MAX_PRIVATE_DATA_BYTES = 4096;
/** The shortest timeout on a shard sets how often it checks all of its links, so a peer may not ask for less. */
export const MIN_PEER_TIMEOUT_MS = 100;

const MAGIC = Buffer.from('SWIR');
const PREFIX_BYTES = 8;
const MAX_BODY_BYTES = 16 * 1024;
export const MAX_FRAME_BYTES = PREFIX_BYTES + MAX_BODY_BYTES;

type HandshakeFrameType =
  | 'hello'
  | 'challenge'
  | 'proof'
  | 'request'
  | 'accept'
  | 'reject'
  | 'offer'
  | 'answer'
  | 'refusal'
  | 'ping'
  | 'pong'
  | 'error';
type GroupFrameType =
  'arrive' | 'later' | 'waiting' | 'welcome' | 'card' | 'cards' | 'failure' | 'left' | 'lost' | 'connect' | 'ended';
export type FrameType = HandshakeFrameType | GroupFrameType;

/** Bytes travel as base64. */
export type FieldValues = Record<
  string,
  string | number | boolean | Uint8Array | readonly (string | number | object)[] | undefined
>;

export function encodeFrame(type: FrameType, values: FieldValues): Buffer {
  const fields = Object.entries(values).map(([name, value]) => [
    name,
    isUint8Array(value) ? Buffer.from(value).toString('base64') : value,
  ]);
  const body = Buffer.from(JSON.stringify({ type, ...Object.fromEntries(fields) }));
  const frame = Buffer.concat([MAGIC, Buffer.alloc(PREFIX_BYTES - MAGIC.length), body]);
  frame.writeUInt32LE(body.length, MAGIC.length);
  return frame;
}

/** The frame at the start of `bytes`, or undefined if it is not all there. Throws as soon as it cannot be one. */
export function decodeFrame(bytes: Buffer, maxBytes = MAX_FRAME_BYTES): Frame | undefined {
  const start = bytes.subarray(0, MAGIC.length);
  if (!start.equals(MAGIC.subarray(0, start.length))) throw protocolError('it does not speak shardwire');
  if (bytes.length < PREFIX_BYTES) return undefined;
  const byteLength = PREFIX_BYTES + bytes.readUInt32LE(MAGIC.length);
  if (byteLength > maxBytes) throw protocolError(`a handshake frame has ${byteLength} bytes`);
  if (bytes.length < byteLength) return undefined;
  let body: unknown;
  try {
    body = JSON.parse(bytes.toString('utf8', PREFIX_BYTES, byteLength));
  } catch {
    throw protocolError('a handshake frame is not JSON');
  }
  if (!isObject(body)) throw protocolError('a handshake frame is not an object');
  return new Frame(body, byteLength);
}

/** A frame from the peer. Each accessor validates its field, and throws a protocol error. */
export class Frame {
  constructor(
    private readonly fields: Record<string, unknown>,
    readonly byteLength: number,
  ) {}

  get type(): string {
    return this.text('type');
  }

  /** So that it can be passed on, in a list. */
  toJSON(): object {
    return this.fields;
  }

  has(name: string): boolean {
    return this.fields[name] !== undefined;
  }

  flag(name: string): boolean {
    return this.fields[name] === true;
  }

  text(name: string): string {
    const value = this.fields[name];
    if (typeof value !== 'string') throw badField(name);
    return value;
  }

  texts(name: string): string[] {
    const value = this.fields[name];
    if (!Array.isArray(value) || !value.every((item) => typeof item === 'string')) throw badField(name);
    return value;
  }

  /** A list of integers from 0 up to, and without, `count`. */
  indices(name: string, count: number): number[] {
    const value = this.fields[name];
    const isIndex = (item: unknown): item is number => typeof item === 'number' && item >>> 0 === item && item < count;
    if (!Array.isArray(value) || !value.every(isIndex)) throw badField(name);
    return value;
  }

  /** A list of objects. */
  frames(name: string, max: number): Frame[] {
    const value = this.fields[name];
    if (!Array.isArray(value) || value.length > max || !value.every(isObject)) throw badField(name);
    return value.map((fields) => new Frame(fields, 0));
  }

  integer(name: string, min: number, max = Infinity): number {
    const value = this.fields[name];
    if (typeof value !== 'number' || !Number.isSafeInteger(value) || value < min || value > max) throw badField(name);
    return value;
  }

  bytes(name: string, min: number, max = min): Buffer {
    const value = Buffer.from(this.text(name), 'base64');
    if (value.length < min || value.length > max) throw badField(name);
    return value;
  }
}

function badField(name: string): Error {
  return protocolError(`the handshake's "${name}" is missing or malformed`);
}
