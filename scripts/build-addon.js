// Builds the addons if one is missing or older than its source. With --werror, always, and warnings fail.
import { spawnSync } from 'node:child_process';
import { readdirSync } from 'node:fs';
import { isStale, run, stop } from './steps.js';

const { CXX, MAKE, PYTHON, npm_config_python, npm_config_node_gyp } = process.env;
const tools = [
  { what: 'a C++ compiler', command: CXX ?? 'g++', debian: 'g++', fedora: 'gcc-c++' },
  { what: 'make', command: MAKE ?? 'make', debian: 'make', fedora: 'make' },
  { what: 'Python', command: npm_config_python ?? PYTHON ?? 'python3', debian: 'python3', fedora: 'python3' },
];

/** Each is built where a program can be linked that uses this function of its library. */
const OPTIONAL_ADDONS = {
  umad: { header: 'infiniband/umad.h', library: 'ibumad', symbol: 'umad_get_ca' },
  verbs: { header: 'infiniband/verbs.h', library: 'ibverbs', symbol: 'ibv_query_gid_ex' },
};

function requireTools() {
  const missing = tools.filter(({ command }) => spawnSync(`${command} --version`, { shell: true }).status !== 0);
  if (missing.length === 0) return;
  stop(
    `cannot build the addon without ${missing.map(({ what, command }) => `${what} (${command})`).join(' and ')}.\n` +
      `  Debian, Ubuntu: sudo apt-get install ${missing.map(({ debian }) => debian).join(' ')}\n` +
      `  Fedora, RHEL:   sudo dnf install ${missing.map(({ fedora }) => fedora).join(' ')}`,
  );
}

/** @param {{ header: string, library: string, symbol: string }} needs */
function canLink({ header, library, symbol }) {
  const input = `#include <${header}>\nint main() { void* volatile used = (void*)${symbol}; return !used; }`;
  return spawnSync(`${tools[0].command} -x c++ - -o /dev/null -l${library}`, { shell: true, input }).status === 0;
}

const werror = process.argv.includes('--werror');
const sources = ['binding.gyp', ...readdirSync('native').map((name) => `native/${name}`)];
const optional = Object.keys(OPTIONAL_ADDONS).filter((name) => canLink(OPTIONAL_ADDONS[name]));
if (werror || ['shardwire', ...optional].some((name) => isStale(`build/Release/${name}.node`, sources))) {
  requireTools();
  console.error('Building the addon...');
  const args = ['rebuild', '--jobs=max', '--', `-Dwerror=${werror}`, ...optional.map((name) => `-D${name}=true`)];
  if (npm_config_node_gyp) run(process.execPath, [npm_config_node_gyp, ...args]);
  else run('node-gyp', args);
}
