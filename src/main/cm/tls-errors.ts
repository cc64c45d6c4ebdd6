// What OpenSSL's failures mean to a user, and what to do about each. Its codes for one failure differ between versions.
import type { X509Certificate } from 'node:crypto';
import type { TLSSocket } from 'node:tls';
import { ShardwireError } from '../../shared/base/errors.js';
import { printable } from '../../shared/base/printable.js';
import { PROTOCOL_VERSION } from '../../shared/wire/handshake.js';

/** What a client has authenticated with. */
export type Offered = 'secret' | 'certificate' | 'rail';

/** A fatal TLS alert, by which a listener that is out of descriptors refuses a client before reading from it. */
export const INTERNAL_ERROR_ALERT = Uint8Array.of(21, 3, 3, 0, 2, 2, 80);
/** What OpenSSL answers when it has no credentials. */
export const HANDSHAKE_FAILURE_ALERT = Uint8Array.of(21, 3, 3, 0, 2, 2, 40);

const WRONG_SECRET =
  'The two sides have different secrets. White space at the ends counts in one given as bytes, and not in text.';

export function mismatchError(offered?: Offered, cause?: unknown): ShardwireError {
  const details = cause ? { cause } : {};
  if (offered === 'rail')
    return new ShardwireError('ERR_UNREACHABLE', "The listener does not know this rail's connection.", details);
  const problem = offered
    ? `Only one side has a ${offered}: the listener has none.`
    : 'Only one side has a secret, or only one has certificates.';
  return new ShardwireError(
    'ERR_AUTH',
    `${problem} Give both the same "secret" or SHARDWIRE_SECRET, or give both "tls".`,
    details,
  );
}

export function explainClientFailure(cause: NodeJS.ErrnoException, offered: Offered): ShardwireError {
  const { code = '' } = cause;
  if (/ALERT_HANDSHAKE_FAILURE/.test(code)) return mismatchError(offered, cause);
  if (offered !== 'certificate' && /ALERT_(ILLEGAL_PARAMETER|DECRYPT_ERROR)/.test(code))
    return new ShardwireError('ERR_AUTH', WRONG_SECRET, { cause });
  const isPlain = /WRONG_VERSION_NUMBER|PACKET_LENGTH_TOO_LONG/.test(code);
  // A listener without a secret cannot tell a rail from a client before it has read from it.
  if (/ALERT_INTERNAL_ERROR/.test(code) || (isPlain && offered === 'rail')) {
    const problem = 'The listener is out of file descriptors or memory. Raise its limit with "ulimit -n".';
    return new ShardwireError('ERR_NO_RESOURCES', problem, { cause });
  }
  if (isPlain) {
    const problem =
      `The listener does not answer in TLS. If it is shardwire, it speaks version 1 of the wire format, and this side ` +
      `needs version ${PROTOCOL_VERSION}. Upgrade shardwire on the older side, or check the address.`;
    return new ShardwireError('ERR_PROTOCOL', problem, { cause });
  }
  return otherFailure(cause);
}

export function explainServerFailure(cause: NodeJS.ErrnoException): ShardwireError {
  const { code = '' } = cause;
  if (/BINDER_DOES_NOT_VERIFY/.test(code)) return new ShardwireError('ERR_AUTH', WRONG_SECRET, { cause });
  if (/NO_SUITABLE_SIGNATURE_ALGORITHM|NO_SHARED_SIGNATURE/.test(code)) return mismatchError(undefined, cause);
  return otherFailure(cause);
}

function otherFailure(cause: NodeJS.ErrnoException): ShardwireError {
  const advice = 'Check that the peer is shardwire of this version, and that nothing on the path changes TLS.';
  return new ShardwireError('ERR_PROTOCOL', `The TLS handshake has failed with ${cause.code}. ${advice}`, { cause });
}

/** For a peer that is not `authorized`. The connecting side gives the name that it expected. Both sides report this text. */
export function certificateError(socket: TLSSocket, certificate?: X509Certificate, name?: string): ShardwireError {
  const [whose, checker] = name === undefined ? ['client', 'listener'] : ['listener', 'client'];
  const code = String(socket.authorizationError);
  const show = (field = ''): string => JSON.stringify(printable(field).slice(0, 100));
  let problem = `is not signed by the ${checker}'s "ca" (${code}). Add its issuer, ${show(certificate?.issuer)}, to that.`;
  if (code === 'CERT_HAS_EXPIRED') {
    problem = `has expired, or one that signs it has: its own is valid until ${certificate?.validTo}. Renew it, or check the clocks.`;
  } else if (code === 'CERT_NOT_YET_VALID') {
    problem = `is not valid yet: its own begins on ${certificate?.validFrom}. Check the clocks.`;
  } else if (code === 'CERT_REVOKED') {
    problem = `is revoked by the ${checker}'s "crl". Issue a new one.`;
  } else if (code.includes('CRL')) {
    problem = `cannot be checked against the ${checker}'s "crl" (${code}). That needs a current list from each authority.`;
  } else if (code === 'INVALID_PURPOSE') {
    problem = `is not meant for a ${whose}. Issue one whose extendedKeyUsage has serverAuth and clientAuth.`;
  } else if (code === 'ERR_TLS_CERT_ALTNAME_INVALID') {
    const names = show(certificate?.subjectAltName ?? certificate?.subject);
    problem = `names ${names}, and not ${show(name)}. Connect to one of its names, or pass one as "servername".`;
  }
  return new ShardwireError('ERR_AUTH', `The ${whose}'s certificate, ${show(certificate?.subject)}, ${problem}`);
}
