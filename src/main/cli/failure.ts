import { ShardwireError } from '../../shared/base/errors.js';

export const enum Exit {
  Failed = 1,
  Misused = 2,
}

/** Prints the error and sets the exit code. Anything but a ShardwireError is a bug, and is rethrown. */
export function reportFailure(error: unknown): void {
  if (!(error instanceof ShardwireError)) throw error;
  const { code, message } = error;
  if (process.argv.includes('--json')) console.log(JSON.stringify({ error: { code, message } }));
  console.error(`shardwire: ${message} (${code})`);
  process.exitCode = code === 'ERR_INVALID_ARGUMENT' ? Exit.Misused : Exit.Failed;
}
