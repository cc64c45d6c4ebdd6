// Brings a checkout up to date: dependencies, the addon, then the TypeScript.
import { isStale, run } from './steps.js';

if (isStale('node_modules/.package-lock.json', ['package-lock.json'])) {
  console.error('Installing dependencies...');
  run('npm', ['ci', '--include=dev', '--ignore-scripts']);
}
await import('./build-addon.js');
run(process.execPath, ['node_modules/typescript/bin/tsc', '--build', '.', 'bench']);
await import('./bundle.js');
