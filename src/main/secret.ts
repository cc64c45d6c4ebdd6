// No error here shows the value, since it was meant as a secret.
import { isUint8Array } from 'node:util/types';
import { invalidArgument, ShardwireError } from '../shared/base/errors.js';

const MIN_SECRET_BYTES = 16;
const ADVICE = 'Make one with "openssl rand -hex 32"';

/** The option if it is given, else SHARDWIRE_SECRET if that is set. */
export function readSecret(given?: unknown): Buffer | undefined {
  if (typeof given === 'string') return checkLength('secret', Buffer.from(given.trim()));
  if (isUint8Array(given)) return checkLength('secret', Buffer.from(given));
  if (given !== undefined) throw invalidArgument('secret', 'a string or Uint8Array', typeof given);

  const variable = process.env.SHARDWIRE_SECRET?.trim();
  if (variable === undefined) return undefined;
  // A script that failed to read the secret leaves it blank, and that must not turn authentication off.
  if (variable === '') {
    throw new ShardwireError(
      'ERR_INVALID_ARGUMENT',
      `"SHARDWIRE_SECRET" is set, but blank. ${ADVICE}, or unset the variable to go without a secret.`,
    );
  }
  return checkLength('SHARDWIRE_SECRET', Buffer.from(variable));
}

function checkLength(name: string, secret: Buffer): Buffer {
  if (secret.length >= MIN_SECRET_BYTES) return secret;
  throw new ShardwireError(
    'ERR_INVALID_ARGUMENT',
    `"${name}" must have at least ${MIN_SECRET_BYTES} bytes, since a shorter one can be guessed. ${ADVICE}.`,
  );
}
