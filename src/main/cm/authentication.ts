import { createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { ShardwireError } from '../../shared/base/errors.js';
import { type Frame, PROTOCOL_VERSION } from '../../shared/wire/handshake.js';
import type { ControlChannel } from './control-channel.js';
import { requireOwnUser } from './peer-user.js';

const NONCE_BYTES = 32;
const PROOF_BYTES = 32;

type Role = 'connector' | 'listener';

/**
 * The client's half of mutual authentication. Each side sends a fresh nonce, then proves that it has the secret with a
 * MAC over both nonces and its role, so a proof can be neither replayed nor reflected. The client proves itself first,
 * so an unauthenticated client gets nothing to test guesses against. A rail names its `bond`, whose key is its secret.
 */
export async function authenticateServer(
  control: ControlChannel,
  secret: Buffer | undefined,
  bond?: Buffer,
): Promise<void> {
  const nonce = sendHello(control, secret, bond);
  const hello = await control.receive('hello');
  const outdated = findVersionError(hello);
  if (outdated) {
    // An older server assumes that a later version includes its own, and would otherwise see only a disconnect.
    await control.sendError(outdated);
    throw outdated;
  }
  const nonces = [nonce, readHello(hello, secret)];
  if (!secret) return;
  void control.send('proof', { proof: prove(secret, 'connector', nonces) });
  verify(await control.receive('proof'), prove(secret, 'listener', nonces));
}

/** The server's half. Without a secret, `checkUser` gets the socket's descriptor, and throws to refuse the client. */
export async function authenticateClient(
  control: ControlChannel,
  hello: Frame,
  secret: Buffer | undefined,
  checkUser = requireOwnUser,
): Promise<void> {
  const outdated = findVersionError(hello);
  if (outdated) throw outdated;
  const peerNonce = readHello(hello, secret);
  if (!secret) checkUser(control.fd);
  const nonces = [peerNonce, sendHello(control, secret)];
  if (!secret) return;
  verify(await control.receive('proof'), prove(secret, 'connector', nonces));
  void control.send('proof', { proof: prove(secret, 'listener', nonces) });
}

function sendHello(control: ControlChannel, secret: Buffer | undefined, bond?: Buffer): Buffer {
  const nonce = randomBytes(NONCE_BYTES);
  void control.send('hello', { version: PROTOCOL_VERSION, nonce, hasSecret: secret !== undefined, bond });
  return nonce;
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

/** Returns the peer's nonce. */
function readHello(hello: Frame, secret: Buffer | undefined): Buffer {
  const nonce = hello.bytes('nonce', NONCE_BYTES);
  if (hello.flag('hasSecret') === (secret !== undefined)) return nonce;
  throw new ShardwireError('ERR_AUTH', 'Only one side has a secret. Give both the same "secret" or SHARDWIRE_SECRET.');
}

function prove(secret: Buffer, role: Role, nonces: readonly Buffer[]): Buffer {
  return createHmac('sha256', secret).update(`shardwire ${role}`).update(Buffer.concat(nonces)).digest();
}

function verify(frame: Frame, expected: Buffer): void {
  if (timingSafeEqual(frame.bytes('proof', PROOF_BYTES), expected)) return;
  throw new ShardwireError(
    'ERR_AUTH',
    'The two sides have different secrets. White space at the ends counts in one given as bytes, and not in text.',
  );
}
