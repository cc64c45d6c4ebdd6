// No error here shows a value, since it may be a private key.
import { X509Certificate } from 'node:crypto';
import type { SecureContext, SecureContextOptions } from 'node:tls';
import { checkOptions, isObject } from '../shared/base/checks.js';
import { invalidArgument, messageOf, ShardwireError } from '../shared/base/errors.js';
import type { EngineOptions } from './api.js';
import { loadTls, requireTls, TLS_OPTIONS } from './cm/tls-session.js';
import { readSecret } from './secret.js';

/** An engine's `tls`. A server is made from the options, and all clients share the context. */
export interface Certificates {
  readonly options: SecureContextOptions;
  readonly context: SecureContext;
}

/** What a side authenticates with: at most one of the two. */
export interface Credentials {
  readonly secret?: Buffer | undefined;
  readonly certificates?: Certificates | undefined;
}

export function hasCredentials({ secret, certificates }: Credentials): boolean {
  return (secret ?? certificates) !== undefined;
}

export function readCredentials({ secret, tls }: EngineOptions): Credentials {
  if (tls === undefined) {
    const bytes = readSecret(secret);
    if (bytes) requireTls(secret === undefined ? 'SHARDWIRE_SECRET' : '"secret"');
    return { secret: bytes };
  }
  requireTls('"tls"');
  if (secret !== undefined)
    throw new ShardwireError('ERR_INVALID_ARGUMENT', 'Give either "secret" or "tls", not both.');
  if (!isObject(tls)) throw invalidArgument('tls', 'an object', typeof tls);
  checkOptions('tls', tls, ['key', 'cert', 'ca', 'crl', 'passphrase']);
  // node:tls would go on without a key, and would trust the system's roots in place of a missing `ca`.
  for (const name of ['key', 'cert', 'ca'] as const) requirePem(name, tls[name]);
  const { key, cert, ca, crl, passphrase } = tls;
  const options = { ...TLS_OPTIONS, ...(copyOf({ key, cert, ca, crl }) as SecureContextOptions), passphrase };
  try {
    // It would also pass over a `ca` that it cannot read.
    for (const authority of [ca].flat()) new X509Certificate(authority);
    return { certificates: { options, context: loadTls().createSecureContext(options) } };
  } catch (cause) {
    const advice = 'The key must be that of "cert", and an encrypted one needs its "passphrase".';
    throw new ShardwireError('ERR_INVALID_ARGUMENT', `Cannot use "tls": ${messageOf(cause)}. ${advice}`, { cause });
  }
}

/** A listener reads them at its first client, when the application may have wiped its key. */
function copyOf(given: unknown): unknown {
  if (ArrayBuffer.isView(given)) return Buffer.from(new Uint8Array(given.buffer, given.byteOffset, given.byteLength));
  if (Array.isArray(given)) return given.map(copyOf);
  return isObject(given)
    ? Object.fromEntries(Object.entries(given).map(([name, value]) => [name, copyOf(value)]))
    : given;
}

function requirePem(name: string, given: unknown): void {
  const items: unknown[] = [given].flat();
  const isPem = (item: unknown): boolean =>
    typeof item === 'string' || ArrayBuffer.isView(item)
      ? Buffer.from(item as string).includes('-----BEGIN ')
      : name === 'key' && isObject(item) && isPem(item.pem);
  if (items.length > 0 && items.every(isPem)) return;
  throw new ShardwireError(
    'ERR_INVALID_ARGUMENT',
    `"tls.${name}" must be the contents of a PEM file, and not its path. Read it with readFileSync().`,
  );
}
