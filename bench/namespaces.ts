import { execFileSync, spawnSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';

const SCRIPT = fileURLToPath(new URL('../../test/lab/two-hosts', import.meta.url));
const NAME = `shardwire-bench-${process.pid}`;
export const SERVER_ADDRESS = '10.213.0.2';

/** Two network namespaces with a cable between them, until it is disposed or the process exits. */
export class Hosts implements Disposable {
  /** What to start a process under. */
  readonly client = ['ip', 'netns', 'exec', `${NAME}-a`];
  readonly server = ['ip', 'netns', 'exec', `${NAME}-b`];

  static arePossible(): boolean {
    return spawnSync('unshare', ['--net', 'ip', 'link']).status === 0;
  }

  constructor(...loss: string[]) {
    this.run('up', ...loss);
    process.once('exit', this[Symbol.dispose]);
  }

  readonly [Symbol.dispose] = (): void => {
    process.off('exit', this[Symbol.dispose]);
    this.run('down');
  };

  get congestionControl(): string {
    const file = '/proc/sys/net/ipv4/tcp_congestion_control';
    return String(execFileSync('ip', [...this.client.slice(1), 'cat', file])).trim();
  }

  /** One of the script's commands. */
  run(...command: (string | number)[]): void {
    execFileSync(SCRIPT, [NAME, ...command.map(String)]);
  }
}
