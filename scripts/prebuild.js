// Before `npm pack`: builds the addons that go into the tarball, for this host's processor and C library.
import { rmSync } from 'node:fs';
import { ADDONS, hasLibrary, requireTools } from './addons.js';
import { run } from './steps.js';

requireTools();
process.env.JOBS ??= 'max';
for (const addon of ADDONS) {
  const { name, folder, needs } = addon;
  rmSync(`${folder}/prebuilds`, { recursive: true, force: true });
  if (hasLibrary(addon)) {
    console.error(`Prebuilding the ${name} addon...`);
    const target = `node@${process.versions.node}`;
    run('prebuildify', ['--napi', '--strip', '--tag-libc', '--name', name, '--cwd', folder, '--target', target]);
  } else {
    console.error(`The tarball will lack the ${name} addon. To include it, install lib${needs?.library}-dev.`);
  }
}
