import { execFile, execFileSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { onTestFinished } from 'vitest';

const script = fileURLToPath(new URL('two-hosts', import.meta.url));

/** Between hosts, only a secret says who is calling. */
export const SECRET = 'the secret of the lab';

/** Two hosts for one test. `loss` is a percentage, and perhaps the one protocol that it strikes. */
export function layCable(...loss) {
  const name = `shardwire-${process.pid}`;
  execFileSync(script, [name, 'up', ...loss.map(String)]);
  onTestFinished(() => void execFileSync(script, [name, 'down']));
  const [a, b] = ['a', 'b'].map((host, index) => ({
    prefix: ['ip', 'netns', 'exec', `${name}-${host}`],
    address: `10.213.0.${index + 1}`,
  }));
  const countLost = () =>
    Number(/packets (\d+)/.exec(execFileSync('ip', [...b.prefix.slice(1), 'nft', 'list', 'ruleset']))[1]);
  /** Any other command of the script's. */
  const cables = (...args) => promisify(execFile)(script, [name, ...args.map(String)]);
  return { a, b, countLost, cables };
}
