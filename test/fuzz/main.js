// `npm run fuzz`. Each target runs in a network namespace of its own, since a mutated address could name any host.
import { spawn } from 'node:child_process';
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { Command, Option } from 'commander';
import { growthOf } from '../support/growth.js';

const TARGETS = ['handshake', 'frames', 'datagrams', 'rings', 'keys', 'ibacm', 'pmi', 'ports'];
/** A batch takes two seconds. */
const HANG_MS = 90_000;
const MOST_GROWTH_MIB = 64;
const ISOLATED = ['--net', '--map-root-user', 'sh', '-c', 'ip link set lo up && exec "$@"', '-'];

const options = new Command('npm run fuzz --')
  .addOption(new Option('--target <names...>').choices(TARGETS).default(TARGETS, 'all'))
  .option('--seconds <time>', 'for each target', Number, 600)
  .option('--cases <count>', 'for each target, in place of a time', Number)
  .option('--seed <number>', 'fixes the mutations, but not the timing', Number, randomInt(2 ** 31))
  .option('--jobs <count>', 'targets at a time', Number, 2)
  .parse()
  .opts();

async function fuzz(name) {
  const script = fileURLToPath(new URL('target.js', import.meta.url));
  const command = [process.execPath, '--expose-gc', script, JSON.stringify({ ...options, name })];
  const child = spawn('unshare', [...ISOLATED, ...command], { stdio: ['ignore', 'inherit', 'inherit', 'ipc'] });
  const watchdog = setTimeout(() => child.kill('SIGKILL'), HANG_MS);
  const sizes = [];
  let latest = { count: 0, outcomes: {} };
  child.on('message', (report) => {
    watchdog.refresh();
    sizes.push((latest = report).residentBytes);
  });
  const [code, signal] = await once(child, 'close');
  clearTimeout(watchdog);

  const growth = growthOf(sizes);
  const problem =
    (child.killed && 'it hung') ||
    (code !== 0 && `it ended with ${signal ?? code}`) ||
    (growth.mib > MOST_GROWTH_MIB && 'its memory keeps growing') ||
    (Object.keys(latest.outcomes).length < 2 && 'every case ended alike');
  if (problem) process.exitCode = 1;
  const outcomes = Object.entries(latest.outcomes).map(([outcome, count]) => `${outcome} ${count}`);
  console.log(
    `${name}: ${problem ? `FAILED, ${problem}` : 'passed'}. ${latest.count} cases (${outcomes.join(', ')}). ${growth.text}`,
  );
}

console.log(`Seed ${options.seed}.`);
const waiting = [...options.target];
await Promise.all(
  Array.from({ length: options.jobs }, async () => {
    while (waiting.length > 0) await fuzz(waiting.shift());
  }),
);
