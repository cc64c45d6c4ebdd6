import { constants, hkdfSync, type X509Certificate } from 'node:crypto';
import type * as Tls from 'node:tls';
import { ShardwireError } from '../../shared/base/errors.js';
import type { LinkSecrets } from '../../shared/devices/device.js';
import { OTHER_RUNTIME } from '../../shared/native/system.js';
import { CipherSize } from '../../shared/wire/cipher-record.js';

/** For both sides. With stateful tickets, which Node keeps no cache for, no session can be resumed. */
export const TLS_OPTIONS = {
  minVersion: 'TLSv1.3',
  maxVersion: 'TLSv1.3',
  ciphers: 'TLS_AES_128_GCM_SHA256',
  ecdhCurve: 'X25519',
  secureOptions: constants.SSL_OP_NO_TICKET,
} as const;

/** The identity of the pre-shared key that a side's own secret gives. Any other is a bond's id. */
export const SECRET_IDENTITY = 'shardwire';

const EXPORTER_LABEL = 'EXPERIMENTAL shardwire';

/** Bun and Deno ignore pre-shared keys, so this cannot be found out by trying. */
export const hasTls = OTHER_RUNTIME === undefined;

/** `what` begins the sentence "... needs TLS". */
export function requireTls(what: string): void {
  if (hasTls) return;
  const problem = `${what} needs TLS with pre-shared keys and exported keys, which ${OTHER_RUNTIME}'s node:tls lacks.`;
  throw new ShardwireError('ERR_UNSUPPORTED', `${problem} Run this program on Node.`);
}

/** On first use, so that a program without credentials does not pay for loading it. */
export function loadTls(): typeof Tls {
  return process.getBuiltinModule('node:tls');
}

export function preSharedKeyOf(secret: Buffer): Buffer {
  return Buffer.from(hkdfSync('sha256', secret, '', 'shardwire psk', CipherSize.Secret));
}

/** A finished TLS handshake with a peer that has been authenticated. It gives secrets while its socket is open. */
export class TlsSession {
  constructor(
    private readonly socket: Tls.TLSSocket,
    private readonly isConnectingSide: boolean,
    readonly peerCertificate?: X509Certificate,
  ) {}

  /** For the offer with this token. */
  linkSecrets(token: Buffer, recordsPerKey: number): LinkSecrets {
    const [connector, listener] = [this.export('connector', token), this.export('listener', token)];
    const [send, receive] = this.isConnectingSide ? [connector, listener] : [listener, connector];
    return { send, receive, recordsPerKey };
  }

  /** Each rail of the bond that this token has offered runs a handshake of its own with it. */
  railSecret(token: Buffer): Buffer {
    return this.export('rails', token);
  }

  /** RFC 8446, section 7.5. */
  private export(purpose: string, token: Buffer): Buffer {
    const context = Buffer.concat([token, Buffer.from(purpose)]);
    return this.socket.exportKeyingMaterial(CipherSize.Secret, EXPORTER_LABEL, context);
  }
}
