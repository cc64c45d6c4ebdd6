import type { X509Certificate } from 'node:crypto';
import { isUint8Array } from 'node:util/types';
import { MAX_TIMER_MS } from '../../shared/base/deadline.js';
import { invalidArgument } from '../../shared/base/errors.js';
import type { Device } from '../../shared/devices/device.js';
import type { NetLink } from '../../shared/devices/index.js';
import { MIN_RECORDS_PER_KEY } from '../../shared/wire/cipher-record.js';
import {
  FEATURES,
  type FieldValues,
  type Frame,
  MAX_PRIVATE_DATA_BYTES,
  MIN_PEER_TIMEOUT_MS,
} from '../../shared/wire/handshake.js';
import type { Connection } from '../api.js';
import type { EngineLink } from '../shards/engine-link.js';
import type { PathHistory } from './path-history.js';
import type { PathCache } from '../paths/api.js';
import type { RailSet } from '../rails/rail-set.js';
import type { Settings } from '../settings.js';
import type { NetLinkSet } from '../shards/net-link-set.js';
import type { ShardSet } from '../shards/shard-set.js';

const MAX_BUNDLE_LENGTH = 160;

/** What a handshake needs of its engine. */
export interface HandshakeContext {
  readonly settings: Settings;
  readonly shards: ShardSet | NetLinkSet;
  readonly paths: PathCache;
  readonly pathHistory: PathHistory;
  /** Creates the connection, which takes over the link before this returns. */
  adopt(established: HandshakeResult): Connection;
}

/** What each side declares about itself, in the `request` and `accept` frames. */
export interface TransportParameters {
  readonly privateData: Buffer;
  readonly maxMessageBytes: number;
  readonly peerTimeoutMs: number;
  readonly deviceKinds: readonly string[];
  readonly rails: number;
  /** The peer has set `encrypt: false`. */
  readonly allowsPlain: boolean;
  readonly recordsPerKey: number;
  /** The peer's half of the name of the link's heartbeat bundle. A side with several shards per device sends none. */
  readonly bundle: string | undefined;
}

export interface Skip {
  readonly device: string;
  readonly reason: string;
}

/** The result of a handshake. */
export interface HandshakeResult {
  readonly link: EngineLink | NetLink;
  /** If the link is a bond. */
  readonly rails: RailSet | undefined;
  readonly isConnectingSide: boolean;
  readonly remoteAddress: string;
  readonly privateData: Buffer;
  readonly maxMessageBytes: number;
  readonly device: Device;
  readonly cipher: string | undefined;
  readonly peerCertificate: X509Certificate | undefined;
  readonly skipped: readonly Skip[];
}

export function writeParameters(
  { maxMessageBytes, peerTimeoutMs, devices, rails, encrypt, recordsPerKey }: Settings,
  privateData: Buffer,
  bundle: string | undefined,
): FieldValues {
  return {
    features: FEATURES,
    privateData,
    maxMessageBytes,
    peerTimeoutMs,
    devices: devices.map(({ device }) => device.kind),
    rails,
    allowsPlain: !encrypt,
    recordsPerKey,
    bundle,
  };
}

export function readParameters(frame: Frame): TransportParameters {
  return {
    privateData: readPrivateData(frame),
    maxMessageBytes: frame.integer('maxMessageBytes', 1),
    peerTimeoutMs: Math.min(Math.max(frame.integer('peerTimeoutMs', 1), MIN_PEER_TIMEOUT_MS), MAX_TIMER_MS),
    deviceKinds: frame.texts('devices'),
    rails: frame.has('rails') ? frame.integer('rails', 1) : 1,
    allowsPlain: frame.flag('allowsPlain'),
    recordsPerKey: frame.has('recordsPerKey') ? frame.integer('recordsPerKey', MIN_RECORDS_PER_KEY) : Infinity,
    bundle: frame.has('bundle') ? frame.text('bundle').slice(0, MAX_BUNDLE_LENGTH) : undefined,
  };
}

export function readPrivateData(frame: Frame): Buffer {
  return frame.bytes('privateData', 0, MAX_PRIVATE_DATA_BYTES);
}

/** A copy, since the handshake sends it later. */
export function checkPrivateData(given: unknown = Buffer.alloc(0)): Buffer {
  if (isUint8Array(given) && given.length <= MAX_PRIVATE_DATA_BYTES) return Buffer.from(given);
  const shown = isUint8Array(given) ? `${given.length} bytes` : given;
  throw invalidArgument('privateData', `a Uint8Array of at most ${MAX_PRIVATE_DATA_BYTES} bytes`, shown);
}
