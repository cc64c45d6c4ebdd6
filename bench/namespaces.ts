import { execFileSync } from 'node:child_process';
import { fileURLToPath } from 'node:url';

const SCRIPT = fileURLToPath(new URL('../../test/lab/two-hosts', import.meta.url));
const NAME = `shardwire-bench-${process.pid}`;
export const SERVER_ADDRESS = '10.213.0.2';

/** Two network namespaces with a cable between them, until `run('down')`. */
export class Hosts {
  readonly client = `${NAME}-a`;
  readonly server = `${NAME}-b`;

  constructor(...loss: string[]) {
    this.run('up', ...loss);
  }

  get congestionControl(): string {
    const file = '/proc/sys/net/ipv4/tcp_congestion_control';
    return String(execFileSync('ip', ['netns', 'exec', this.client, 'cat', file])).trim();
  }

  /** One of the script's commands. */
  run(...command: (string | number)[]): void {
    execFileSync(SCRIPT, [NAME, ...command.map(String)]);
  }
}
