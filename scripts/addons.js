// The three addons, and what building them takes. Each has a folder of its own, since node-gyp-build loads one a folder.
import { spawnSync } from 'node:child_process';

/** @typedef {{ name: string, folder: string, needs?: { header: string, library: string, symbol: string } }} Addon */

/** @type {Addon[]} */
export const ADDONS = [
  { name: 'shardwire', folder: '.' },
  {
    name: 'umad',
    folder: 'native/umad',
    needs: { header: 'infiniband/umad.h', library: 'ibumad', symbol: 'umad_get_ca' },
  },
  {
    name: 'verbs',
    folder: 'native/verbs',
    needs: { header: 'infiniband/verbs.h', library: 'ibverbs', symbol: 'ibv_query_gid_ex' },
  },
];

const { CXX = 'g++', MAKE = 'make', PYTHON = 'python3', npm_config_python } = process.env;
const TOOLS = [
  { what: 'a C++ compiler', command: CXX, debian: 'g++', fedora: 'gcc-c++' },
  { what: 'make', command: MAKE, debian: 'make', fedora: 'make' },
  { what: 'Python', command: npm_config_python ?? PYTHON, debian: 'python3', fedora: 'python3' },
];

/** What is missing for a build, and how to get it. */
export function findMissingTools() {
  const missing = TOOLS.filter(({ command }) => spawnSync(`${command} --version`, { shell: true }).status !== 0);
  if (missing.length === 0) return undefined;
  return (
    `cannot build the addon without ${missing.map(({ what, command }) => `${what} (${command})`).join(' and ')}.\n` +
    `  Debian, Ubuntu: sudo apt-get install ${missing.map(({ debian }) => debian).join(' ')}\n` +
    `  Fedora, RHEL:   sudo dnf install ${missing.map(({ fedora }) => fedora).join(' ')}`
  );
}

/** @param {Addon} addon */
export function hasLibrary({ needs }) {
  if (!needs) return true;
  const input = `#include <${needs.header}>\nint main() { void* volatile used = (void*)${needs.symbol}; return !used; }`;
  return spawnSync(`${CXX} -x c++ - -o /dev/null -l${needs.library}`, { shell: true, input }).status === 0;
}
