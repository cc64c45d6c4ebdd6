// Helpers for the build scripts, which run before any dependency is installed.
import { spawnSync } from 'node:child_process';
import { statSync } from 'node:fs';
import { fileURLToPath } from 'node:url';

process.chdir(fileURLToPath(new URL('..', import.meta.url)));

/** @param {string} message */
export function stop(message) {
  console.error(`shardwire: ${message}`);
  process.exit(1);
}

/**
 * Runs a command, and shows its output only if it fails.
 * @param {string} command
 * @param {string[]} args
 */
export function run(command, args) {
  const problem = tryRun(command, args);
  if (problem) stop(problem);
}

/**
 * Returns a command's output if it fails.
 * @param {string} command
 * @param {string[]} args
 */
export function tryRun(command, args) {
  const { status, error, stdout, stderr } = spawnSync(command, args, { encoding: 'utf8' });
  return status === 0 ? undefined : `"${[command, ...args].join(' ')}" failed.\n${error?.message ?? stdout + stderr}`;
}

/**
 * @param {string} product
 * @param {string[]} sources
 */
export function isStale(product, sources) {
  const built = statSync(product, { throwIfNoEntry: false });
  return !built || sources.some((source) => statSync(source).mtimeMs > built.mtimeMs);
}
