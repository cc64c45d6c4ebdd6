// In a checkout, builds each addon that is missing or older than its source. In an installed package, each that has no
// prebuilt file which loads on this host. With --werror, all of them, and warnings fail.
import { spawnSync } from 'node:child_process';
import { existsSync, readdirSync } from 'node:fs';
import { ADDONS, hasLibrary, requireTools } from './addons.js';
import { isStale, run } from './steps.js';

const werror = process.argv.includes('--werror');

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

for (const addon of ADDONS) {
  if ((!werror && isUsable(addon)) || !hasLibrary(addon)) continue;
  requireTools();
  console.error(`Building the ${addon.name} addon...`);
  const args = ['rebuild', `--directory=${addon.folder}`, '--jobs=max', '--', `-Dwerror=${werror}`];
  const { npm_config_node_gyp } = process.env;
  if (npm_config_node_gyp) run(process.execPath, [npm_config_node_gyp, ...args]);
  else run('node-gyp', args);
}
