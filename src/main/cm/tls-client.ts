// The connecting side's TLS handshake. It offers a pre-shared key or a certificate, and never both.
import { isIP } from 'node:net';
import type { ConnectionOptions, SecureContext, TLSSocket } from 'node:tls';
import { protocolError, type ShardwireError } from '../../shared/base/errors.js';
import { PROTOCOL_NAME } from '../../shared/wire/handshake.js';
import type { Certificates } from '../credentials.js';
import type { ControlChannel } from './control-channel.js';
import { certificateError, explainClientFailure, mismatchError, type Offered } from './tls-errors.js';
import { loadTls, preSharedKeyOf, SECRET_IDENTITY, TLS_OPTIONS, TlsSession } from './tls-session.js';

/** It trusts no certificate. */
let secretContext: SecureContext | undefined;

export async function startTlsWithSecret(
  control: ControlChannel,
  secret: Buffer,
  identity = SECRET_IDENTITY,
): Promise<TlsSession> {
  const offered = identity === SECRET_IDENTITY ? 'secret' : 'rail';
  const socket = await start(control, offered, {
    secureContext: (secretContext ??= loadTls().createSecureContext({ ...TLS_OPTIONS, ca: [] })),
    pskCallback: () => ({ psk: preSharedKeyOf(secret), identity }),
  });
  // A listener may ignore the key and show a certificate, which proves nothing here.
  await conclude(control, socket, socket.isSessionReused() ? undefined : mismatchError(offered));
  return new TlsSession(socket, true);
}

/** The listener has yet to judge this side's certificate. It answers the first frame with an error if it refuses that. */
export async function startTlsWithCertificates(
  control: ControlChannel,
  { context }: Certificates,
  name: string,
): Promise<TlsSession> {
  const socket = await start(control, 'certificate', {
    secureContext: context,
    servername: isIP(name) ? undefined : name,
    checkServerIdentity: (_, certificate) => loadTls().checkServerIdentity(name, certificate),
  });
  const certificate = socket.getPeerX509Certificate();
  const refusal = socket.authorized ? undefined : certificateError(socket, certificate, name);
  await conclude(control, socket, refusal);
  return new TlsSession(socket, true, certificate);
}

function start(control: ControlChannel, offered: Offered, options: ConnectionOptions): Promise<TLSSocket> {
  return control.startTls(
    (carrier) =>
      new Promise((resolve, reject) => {
        // The callers judge the listener themselves, in order to tell it why it is refused.
        const all = { ...options, socket: carrier, ALPNProtocols: [PROTOCOL_NAME], rejectUnauthorized: false };
        const socket: TLSSocket = loadTls().connect(all, () => resolve(socket));
        socket.on('error', reject);
      }),
    (error) => explainClientFailure(error, offered),
  );
}

async function conclude(control: ControlChannel, socket: TLSSocket, refusal?: ShardwireError): Promise<void> {
  if (socket.alpnProtocol !== PROTOCOL_NAME) throw refusal ?? protocolError('it speaks TLS, but not shardwire');
  if (!refusal) return;
  await control.sendError(refusal);
  throw refusal;
}
