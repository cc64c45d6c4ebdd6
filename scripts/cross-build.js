// Builds an addon for another processor or C library with zig, which brings their headers and links its own C++ library in.
import { execFile, execFileSync, spawnSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { stop } from './steps.js';

const TRIPLES = new Map([
  ['x64-glibc', 'x86_64-linux-gnu.2.28'],
  ['x64-musl', 'x86_64-linux-musl'],
  ['arm64-glibc', 'aarch64-linux-gnu.2.28'],
  ['arm64-musl', 'aarch64-linux-musl'],
]);
/** Node has another C++ library, whose functions must not take the place of the addon's. */
const EXPORTS = '{ global: napi_register_module_v1; node_api_module_get_api_version_v1; local: *; };';

/** @param {string | undefined} text */
export function readTargets(text) {
  const names = text?.toLowerCase().match(/[^\s,;]+/g);
  if (!names) return undefined;
  const targets = names.includes('all') ? [...TRIPLES.keys()] : [...new Set(names)];
  const unknown = targets.find((name) => !TRIPLES.has(name));
  if (unknown) stop(`TARGETS has ${JSON.stringify(unknown)}. It takes "all", or ${[...TRIPLES.keys()].join(', ')}.`);
  if (spawnSync('zig', ['version']).status !== 0) stop('TARGETS needs zig on the path. conda-forge has it.');
  return targets;
}

/**
 * An RDMA addon links to this host's library, and so is built only for this host's processor, and glibc.
 * @param {import('./addons.js').Addon} addon
 * @param {string} target
 */
export async function crossBuild({ name, folder, needs }, target) {
  if (needs && target !== `${process.arch}-glibc`) return;
  const [arch, libc] = target.split('-');
  const { defines, cflags } = readJson('native/common.gypi').target_defaults;
  const { sources } = readJson(`${folder}/binding.gyp`).targets[0];
  const [output, scratch] = [`${folder}/prebuilds/linux-${arch}`, mkdtempSync(join(tmpdir(), 'shardwire-'))];
  mkdirSync(output, { recursive: true });
  writeFileSync(`${scratch}/exports`, EXPORTS);
  // The rest of /usr/include is for this host's glibc.
  if (needs) symlinkSync('/usr/include/infiniband', `${scratch}/infiniband`);
  const headers = [join(process.execPath, '../../include/node'), 'node_modules/node-addon-api', scratch];
  try {
    await promisify(execFile)('zig', [
      ...['c++', '-target', TRIPLES.get(target), '-std=gnu++17', '-O3', '-fPIC', '-shared', '-s', ...cflags],
      ...defines.map((define) => `-D${define}`),
      ...headers.flatMap((each) => ['-isystem', each]),
      ...sources.map((source) => join(folder, source)),
      ...(needs ? [findLibrary(needs.library)] : []),
      ...[`-Wl,--version-script=${scratch}/exports`, '-o', `${output}/${name}.${libc}.node`],
    ]);
  } finally {
    rmSync(scratch, { recursive: true });
  }
}

/** @param {string} file */
function readJson(file) {
  return JSON.parse(readFileSync(file, 'utf8'));
}

/** @param {string} library */
function findLibrary(library) {
  return execFileSync('g++', [`-print-file-name=lib${library}.so`], { encoding: 'utf8' }).trim();
}
