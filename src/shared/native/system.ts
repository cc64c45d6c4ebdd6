import { messageOf, ShardwireError } from '../base/errors.js';
import { packageFile, requireAddon } from './files.js';

export const BUNDLING_ADVICE = 'If the program is bundled, mark "shardwire" as external.';

/** Throws one error that says what this system lacks. */
export function loadMainAddon(): unknown {
  const { platform, arch, version } = process;
  const [major, minor] = process.versions.node.split('.').map(Number);
  if (platform !== 'linux') throw unsupported(`shardwire runs on Linux only, and this is ${platform}.`);
  if (major < 20 || (major === 20 && minor < 19))
    throw unsupported(`shardwire needs Node 20.19, 22.12 or later, and this is ${version}.`);
  try {
    packageFile('.');
  } catch (cause) {
    throw unsupported(`Cannot find shardwire's own files. ${BUNDLING_ADVICE}`, cause);
  }
  try {
    return requireAddon('.');
  } catch (cause) {
    const advice = 'Install g++, make and python3, then run "npm rebuild shardwire".';
    throw unsupported(`Cannot load shardwire's addon on ${arch}: ${messageOf(cause).split('\n')[0]}. ${advice}`, cause);
  }
}

function unsupported(message: string, cause?: unknown): ShardwireError {
  return new ShardwireError('ERR_UNSUPPORTED', message, cause ? { cause } : {});
}
