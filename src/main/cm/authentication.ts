// How a control channel begins: with TLS if there are credentials, and otherwise with a `hello` in the clear. Each side goes by
// its own credentials alone, so nothing on the path can talk it out of TLS.
import { ShardwireError } from '../../shared/base/errors.js';
import { type FieldValues, type Frame, PROTOCOL_VERSION } from '../../shared/wire/handshake.js';
import { type Credentials, hasCredentials } from '../credentials.js';
import type { ControlChannel } from './control-channel.js';
import { requireOwnClient, requireOwnServer, type UserRule } from './peer-user.js';
import { startTlsWithCertificates, startTlsWithSecret } from './tls-client.js';
import { HANDSHAKE_FAILURE_ALERT, mismatchError } from './tls-errors.js';
import { type Admitted, TlsServer } from './tls-server.js';
import { hasTls, type TlsSession } from './tls-session.js';
import { answerChallenge } from './user-token.js';

const TLS_HANDSHAKE_RECORD = 22;
const HTTP_REQUEST = /^(GET|HEAD|POST|PUT|DELETE|CONNECT|OPTIONS|TRACE|PATCH|PRI) /;
const HTTP_REFUSAL = 'This port speaks shardwire, and not HTTP. Connect to it with shardwire.';
/** A listener of version 1 tells its version only after a `hello` with this field. */
const HELLO = { version: PROTOCOL_VERSION, nonce: Buffer.alloc(32) };

/** The connecting side's half. With certificates, the listener's must have that `name`. Without credentials, a `userRule` has its user checked. */
export async function authenticateServer(
  control: ControlChannel,
  { secret, certificates }: Credentials,
  name: string,
  userRule?: UserRule,
): Promise<TlsSession | undefined> {
  if (certificates) return await startTlsWithCertificates(control, certificates, name);
  if (secret) return await startTlsWithSecret(control, secret);
  if (userRule) await requireOwnServer(control, userRule, (fields) => greet(control, fields));
  else await greet(control, {});
  return undefined;
}

/** Returns the listener's `hello`. */
async function greet(control: ControlChannel, fields: FieldValues): Promise<Frame> {
  void control.send('hello', { ...HELLO, ...fields });
  let reply = await control.receive('hello', 'challenge');
  if (reply.type === 'challenge') {
    void control.send('proof', answerChallenge(control.tcp, reply));
    reply = await control.receive('hello');
  }
  const outdated = findVersionError(reply);
  if (!outdated) return reply;
  // An older listener assumes that a later version includes its own, and would otherwise see only a disconnect.
  await control.sendError(outdated);
  throw outdated;
}

/** The listening side's half, for all clients of one listener. */
export class Authenticator {
  private tlsServer: TlsServer | undefined = undefined;

  /** Without credentials, and without a `userRule`, it admits anyone. */
  constructor(
    private readonly credentials: Credentials,
    private readonly userRule: UserRule | undefined,
    private readonly findRailSecret: (bondId: string) => Buffer | undefined = () => undefined,
  ) {}

  async authenticate(control: ControlChannel): Promise<Admitted> {
    const start = await control.peek();
    if (start[0] === TLS_HANDSHAKE_RECORD && !hasTls) throw refuse(control, HANDSHAKE_FAILURE_ALERT, mismatchError());
    if (start[0] === TLS_HANDSHAKE_RECORD)
      return await (this.tlsServer ??= new TlsServer(this.credentials, this.findRailSecret)).accept(control);
    if (HTTP_REQUEST.test(start.toString('latin1', 0, 8))) throw refuseHttp(control);
    const hello = await control.receive('hello');
    const outdated = findVersionError(hello);
    if (outdated) throw outdated;
    if (hasCredentials(this.credentials)) throw mismatchError();
    if (this.userRule) {
      await requireOwnClient(control, this.userRule, (fields) => {
        void control.send('challenge', fields);
        return control.receive('proof');
      });
    }
    void control.send('hello', { version: PROTOCOL_VERSION, ...answerChallenge(control.tcp, hello) });
    return {};
  }
}

function refuseHttp(control: ControlChannel): ShardwireError {
  const head = `HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Type: text/plain\r\nContent-Length: ${HTTP_REFUSAL.length + 1}`;
  const error = new ShardwireError('ERR_PROTOCOL', `The client speaks HTTP. ${HTTP_REFUSAL}`);
  return refuse(control, `${head}\r\n\r\n${HTTP_REFUSAL}\n`, error);
}

/** Answers in the client's own protocol. */
function refuse(control: ControlChannel, answer: string | Uint8Array, error: ShardwireError): ShardwireError {
  control.socket.write(answer);
  control.abort(error);
  return error;
}

/** Each side sends the highest version that it speaks, and the lower one applies. Both sides report this text. */
function findVersionError(hello: Frame): ShardwireError | undefined {
  const version = hello.integer('version', 1);
  if (version >= PROTOCOL_VERSION) return undefined;
  return new ShardwireError(
    'ERR_PROTOCOL',
    `One side speaks version ${version} of shardwire's wire format, and the other needs version ${PROTOCOL_VERSION}. ` +
      'Upgrade shardwire on the older side.',
  );
}
