// In a checkout, builds each addon that is missing or older than its source. In an installed package, each that has no
// prebuilt file which loads on this host. With --werror, all of them, and warnings fail. An install succeeds without
// them, since the engine then runs on node:net.
import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync } from 'node:fs';
import { ADDONS, findMissingTools, hasLibrary } from './addons.js';
import { isStale, stop, tryRun } from './steps.js';

const werror = process.argv.includes('--werror');
const mayFail = process.env.npm_lifecycle_event === 'install' && !werror;

/** @param {import('./addons.js').Addon} addon */
function isUsable({ name, folder }) {
  if (!existsSync('src'))
    return spawnSync(process.execPath, ['-e', `require('node-gyp-build')('${folder}')`]).status === 0;
  const sources = ['native', folder].flatMap((each) => readdirSync(each).map((file) => `${each}/${file}`));
  return !isStale(
    `${folder}/build/Release/${name}.node`,
    sources.filter((file) => /\.(cc|h|gypi?)$/.test(file)),
  );
}

/**
 * Returns why it has failed.
 * @param {import('./addons.js').Addon} addon
 */
function build({ name, folder }) {
  console.error(`Building the ${name} addon...`);
  const args = ['rebuild', `--directory=${folder}`, '--jobs=max', '--', `-Dwerror=${werror}`];
  const { npm_config_node_gyp } = process.env;
  return npm_config_node_gyp ? tryRun(process.execPath, [npm_config_node_gyp, ...args]) : tryRun('node-gyp', args);
}

for (const addon of process.platform === 'linux' && !process.versions.bun && !process.versions.deno ? ADDONS : []) {
  if ((!werror && isUsable(addon)) || !hasLibrary(addon)) continue;
  const problem = findMissingTools() ?? build(addon);
  if (!problem) continue;
  if (!mayFail) stop(problem);
  console.error(
    `shardwire: ${problem}\nIt goes without the ${addon.name} addon. "shardwire doctor" shows what that leaves.`,
  );
}
