// Before `npm pack`: builds the addons that go into the tarball. They are for this host's processor and C library, unless
// TARGETS names others, as in "x64-glibc,arm64-musl", or is "all".
import { rmSync } from 'node:fs';
import { ADDONS, findMissingTools, hasLibrary } from './addons.js';
import { crossBuild, readTargets } from './cross-build.js';
import { run, stop } from './steps.js';

const targets = readTargets(process.env.TARGETS);
const problem = process.platform === 'linux' ? findMissingTools() : 'the addons are built on Linux.';
if (problem && targets) stop(problem);
if (problem) {
  // yarn and pnpm pack what they install from a git URL.
  console.error(`The tarball will have no prebuilt addons: ${problem}`);
  process.exit();
}
process.env.JOBS ??= 'max';
for (const addon of ADDONS) {
  const { name, folder, needs } = addon;
  rmSync(`${folder}/prebuilds`, { recursive: true, force: true });
  if (!hasLibrary(addon)) {
    console.error(`The tarball will lack the ${name} addon. To include it, install lib${needs?.library}-dev.`);
    continue;
  }
  console.error(`Prebuilding the ${name} addon...`);
  const node = `node@${process.versions.node}`;
  if (targets) await Promise.all(targets.map((target) => crossBuild(addon, target)));
  else run('prebuildify', ['--napi', '--strip', '--tag-libc', '--name', name, '--cwd', folder, '--target', node]);
}
