import { ShardwireError } from '../../shared/base/errors.js';

export const enum Exit {
  Failed = 1,
  Misused = 2,
}

/** Anything but a ShardwireError is a bug, and is thrown on. */
export function reportFailure(error: unknown): void {
  if (!(error instanceof ShardwireError)) throw error;
  const { code, message } = error;
  if (process.argv.includes('--json')) console.log(JSON.stringify({ error: { code, message } }));
  console.error(`shardwire: ${message} (${code})`);
  process.exitCode = code === 'ERR_INVALID_ARGUMENT' ? Exit.Misused : Exit.Failed;
}
