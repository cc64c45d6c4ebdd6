import { once } from 'node:events';
import type { Command } from 'commander';
import { AcmServer } from '../paths/acm-server.js';
import type { PathOptions, PathQuery, PathRecord } from '../paths/api.js';
import { Paths } from '../paths/cache.js';
import { readPathSettings } from '../settings.js';
import { parseBigInteger, parseInteger, parseSelector } from './values.js';

type ResolveOptions = PathOptions & PathQuery & { fresh?: boolean; timeoutMs?: number; json?: boolean };

export function addPathsCommands(program: Command): void {
  const paths = program.command('paths').description('look up InfiniBand and RoCE path records');
  withFiles(paths.command('resolve'))
    .description('print the path to one destination; only the fields given are matched')
    .option('--dlid <lid>', "the destination's LID", parseInteger)
    .option('--dgid <gid>', "the destination's GID")
    .option('--address <host>', "the destination's name or IP address")
    .option('--slid <lid>', 'a LID of the local port', parseInteger)
    .option('--sgid <gid>', "the local port's GID")
    .option('--pkey <key>', 'the partition key', parseInteger)
    .option('--sl <n>', 'the service level', parseInteger)
    .option('--service-id <id>', 'the service id', parseBigInteger)
    .option('--qos-class <n>', 'the QoS class', parseInteger)
    .option('--traffic-class <n>', 'the traffic class', parseInteger)
    .option('--flow-label <n>', 'the flow label', parseInteger)
    .option('--hop-limit <n>', 'the hop limit', parseInteger)
    .option('--reversible', 'only a path that also leads back')
    .option('--mtu-bytes <selector>', 'N, above:N, below:N or best', parseSelector)
    .option('--rate-gbps <selector>', 'likewise', parseSelector)
    .option('--packet-lifetime <selector>', 'likewise', parseSelector)
    .option('--fresh', 'ask the fabric, whatever the route file says')
    .option('--timeout-ms <ms>', 'give up after this long', parseInteger)
    .option('--json', 'print JSON')
    .action(resolve);
  withFiles(paths.command('serve'))
    .description("offer one cache to this host's programs, over ibacm's protocol, until SIGINT or SIGTERM")
    .requiredOption('--socket <path>', 'the Unix socket to make; librdmacm looks for /run/ibacm.sock')
    .option('--ttl-ms <ms>', 'how long a record stays in the cache', parseInteger)
    .action(serve);
}

function withFiles(command: Command): Command {
  return command
    .option('--route-file <file>', "routes in ibacm's format opensm_full_v1")
    .option('--hosts-file <file>', 'a name or IP address, and its GID, on each line');
}

async function resolve({ routeFile, hostsFile, fresh, timeoutMs, json, ...query }: ResolveOptions): Promise<void> {
  const paths = await Paths.open(readPathSettings({ routeFile, hostsFile }));
  const record = await paths.resolve(query, { fresh, timeoutMs }).finally(() => paths.close());
  // JSON has no integers of 64 bits.
  console.log(json ? JSON.stringify({ ...record, serviceId: String(record.serviceId) }) : tabulate(record));
}

function tabulate(record: PathRecord): string {
  const shown = { ...record, serviceId: `0x${record.serviceId.toString(16)}`, pkey: `0x${record.pkey.toString(16)}` };
  return Object.entries(shown)
    .map(([name, value]) => name.padEnd(16) + String(value))
    .join('\n');
}

async function serve({ socket, ...options }: PathOptions & { socket: string }): Promise<void> {
  const paths = await Paths.open(readPathSettings(options));
  const server = new AcmServer(paths);
  const stopped = Promise.race(['SIGINT', 'SIGTERM'].map((signal) => once(process, signal)));
  await server.listen(socket);
  console.log(`Serving paths on ${socket}.`);
  await stopped;
  server.close();
  await paths.close();
}
