import { Command, InvalidArgumentError, Option } from 'commander';

export const SUITES = {
  peers: 'every library, on every metric',
  modes: "both progress modes, and an idle engine's load",
  sizes: 'bandwidth from 64 B to 64 MiB',
  encrypted: 'tcp with a secret, beside node:tls. All other suites run unencrypted',
  'no-addon': 'tcp on node:net, beside ordinary node:net',
  requests: 'JSON calls, beside ids on node:net, grpc-js, undici and NATS',
  publish: 'one to many, beside a loop over node:net, zeromq and NATS',
  collectives: 'allReduce and barrier, beside MPICH',
  threads: 'attached threads, and a pool of them that serves calls',
  loads: 'a modest rate, large messages, and a small one behind them',
  builds: 'for await and the first reply, beside the build given by --against',
  connections: '1 to 1,000 busy connections, with messages of 64 B to 256 KiB',
  'one-core': 'both processes pinned to one core',
  'one-sided': 'put and get',
  footprint: 'what a send allocates, and what a write of 1 GiB holds',
  crowd: 'thousands of idle connections',
  hosts: 'udp on a clean and a lossy cable (needs root)',
  rails: 'two shaped cables, and cuts (needs root)',
  paths: 'the path cache (needs the simulated subnet)',
};
export type SuiteName = keyof typeof SUITES;

interface Options {
  readonly suite: SuiteName[];
  readonly device: string[];
  readonly peer: RegExp;
  readonly metric: RegExp;
  readonly rounds: number;
  readonly ms: number;
  readonly against?: string;
  readonly json?: string;
}

function positive(text: string): number {
  if (/^[1-9]\d*$/.test(text)) return Number(text);
  throw new InvalidArgumentError('It must be a whole number from 1.');
}

function pattern(text: string): RegExp {
  try {
    return new RegExp(text, 'i');
  } catch {
    throw new InvalidArgumentError('It must be a regular expression.');
  }
}

const suiteList = Object.entries(SUITES).map(([name, about]) => `  ${name.padEnd(13)}${about}`);

export const options = new Command('npm run bench --')
  .addOption(new Option('--suite <names...>', 'see below').choices(Object.keys(SUITES)).default(['peers']))
  .addOption(new Option('--device <kinds...>').choices(['shm', 'tcp']).default(['shm', 'tcp']))
  .addOption(new Option('--peer <pattern>', 'only contenders whose names match').argParser(pattern).default(/./, 'all'))
  .addOption(new Option('--metric <pattern>', 'only metrics whose titles match').argParser(pattern).default(/./, 'all'))
  .option('--rounds <count>', 'of measuring each contender in turn', positive, 9)
  .option('--ms <duration>', 'of one measurement', positive, 400)
  .option('--against <folder>', 'another checkout of shardwire, built')
  .option('--json <file>', "also write every round's figures there")
  .addHelpText('after', `\nSuites:\n${suiteList.join('\n')}`)
  .parse()
  .opts<Options>();
