// Installs the libraries that the benchmark compares with. Nothing else needs them.
import { isStale, run } from './steps.js';

if (isStale('bench/peers/node_modules/.package-lock.json', ['bench/peers/package-lock.json'])) {
  console.error("Installing the benchmark's peers...");
  run('npm', ['ci', '--ignore-scripts', '--prefix', 'bench/peers']);
}
