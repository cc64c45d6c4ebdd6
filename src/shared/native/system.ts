// Loads the main addon, or finds why this system cannot.
import { messageOf, ShardwireError } from '../base/errors.js';
import { packageFile, loadAddon } from './files.js';

export const BUNDLING_ADVICE = 'If the program is bundled, mark "shardwire" as external.';

/** Bun or Deno. Both abort the process when the addon calls libuv. */
export const OTHER_RUNTIME = ['Bun', 'Deno'].find((name) => name.toLowerCase() in process.versions);

/** Returns the addon, or a text that says why there is none. Throws where the engine cannot run without it either. */
export function loadMainAddon(): object | string {
  const { platform, arch, version } = process;
  const [major, minor] = process.versions.node.split('.').map(Number);
  if (!(major > 22 || (major === 22 && minor >= 12) || (major === 20 && minor >= 19)))
    throw unsupported(`shardwire needs Node 20.19, 22.12 or later, and this is ${version}.`);
  try {
    packageFile('.');
  } catch (cause) {
    throw unsupported(`Cannot find shardwire's own files. ${BUNDLING_ADVICE}`, cause);
  }
  if (OTHER_RUNTIME) return `it needs Node, and this is ${OTHER_RUNTIME}`;
  if (platform !== 'linux') return `it needs Linux, and this is ${platform}`;
  if (hasFlag('--no-addons')) return 'Node was started with --no-addons';
  checkPermissions();
  try {
    return loadAddon('.') as object;
  } catch (error) {
    const advice = 'Install g++, make and python3, then run "npm rebuild shardwire"';
    return `it cannot be loaded on ${arch}: ${messageOf(error).split('\n')[0]}. ${advice}`;
  }
}

function hasFlag(flag: string): boolean {
  const given = [...process.execArgv, ...(process.env.NODE_OPTIONS?.split(' ') ?? [])];
  return given.some((word) => word.replaceAll('_', '-') === flag);
}

/** A forgotten flag is easily added, so it is no reason to run slowly. */
function checkPermissions(): void {
  const { permission } = process as Partial<typeof process>;
  if (!permission) return;
  // node-gyp-build looks for this file, to choose between glibc and musl.
  const marker = '/etc/alpine-release';
  const missing = [
    ...(permission.has('addon') || hasFlag('--allow-addons') ? [] : ['--allow-addons']),
    ...(permission.has('worker') ? [] : ['--allow-worker']),
    ...(permission.has('fs.read', marker) ? [] : [`--allow-fs-read=${marker}`]),
  ];
  if (missing.length === 0) return;
  throw unsupported(
    `Under Node's permission model, shardwire also needs ${missing.join(' ')}. With --no-addons it runs without those, on node:net.`,
  );
}

function unsupported(message: string, cause?: unknown): ShardwireError {
  return new ShardwireError('ERR_UNSUPPORTED', message, cause ? { cause } : {});
}
