// Reads the rank, the size and rank 0's address from a launcher's environment variables.
import { invalidArgument, ShardwireError } from '../../../shared/base/errors.js';
import { MAX_RANKS } from '../../../shared/wire/group.js';
import { LAST_PORT } from '../../cm/address.js';

type Variables = NodeJS.ProcessEnv;

/** Innermost first: torchrun and mpirun are often started by Slurm, whose variables they pass on. */
const LAUNCHERS = [
  { rank: 'PMI_RANK', sizes: ['PMI_SIZE'] },
  { rank: 'OMPI_COMM_WORLD_RANK', sizes: ['OMPI_COMM_WORLD_SIZE'] },
  { rank: 'RANK', sizes: ['WORLD_SIZE'] },
  { rank: 'SLURM_PROCID', sizes: ['SLURM_STEP_NUM_TASKS', 'SLURM_NTASKS'] },
  { rank: 'JOB_COMPLETION_INDEX', sizes: ['WORLD_SIZE'] },
];

export interface RankInfo {
  readonly rank: number;
  readonly size: number;
}

export interface Launch extends RankInfo {
  /** How the ranks find rank 0: by this or by `master`. A group of one needs neither. */
  readonly pmiFd?: number;
  readonly master?: { readonly host: string; readonly port: number };
}

export function readLaunch(env: Variables): Launch {
  const rankInfo = readRankInfo(env);
  if (env.PMI_FD) return { ...rankInfo, pmiFd: readInteger(env, 'PMI_FD', 0, 2 ** 31 - 1) };
  if (rankInfo.size === 1) return rankInfo;
  const host = env.MASTER_ADDR?.trim().replace(/^\[(.*)\]$/, '$1');
  if (!host) throw missing('MASTER_ADDR', "Set it to the name or address of rank 0's host");
  if (!/^[^\s/]+$/.test(host) || /^[^:]*:[^:]*$/.test(host))
    throw invalidArgument('MASTER_ADDR', 'a host name or IP address, without a port', host);
  return { ...rankInfo, master: { host, port: readPort(env) } };
}

function readRankInfo(env: Variables): RankInfo {
  const launcher = env.PMI_FD ? LAUNCHERS[0] : LAUNCHERS.find(({ rank }) => env[rank]);
  if (!launcher) {
    const half = LAUNCHERS.find(({ sizes }) => sizes.length === 1 && Number(env[sizes[0]] || 1) !== 1);
    if (half) throw missing(half.rank, `${half.sizes[0]} is, so this process needs a rank`);
    return { rank: 0, size: 1 };
  }
  if (!env[launcher.rank]) throw missing(launcher.rank, 'PMI_FD is, so the launcher should have set it');
  const sizeName = launcher.sizes.find((name) => env[name]);
  if (!sizeName) throw missing(launcher.sizes.join(' or '), `${launcher.rank} is, so set it to the number of ranks`);
  const size = readInteger(env, sizeName, 1, MAX_RANKS);
  return { rank: readInteger(env, launcher.rank, 0, size - 1), size };
}

function readPort(env: Variables): number {
  if (env.SHARDWIRE_PORT) return readInteger(env, 'SHARDWIRE_PORT', 1, LAST_PORT);
  // The launcher may hold that port itself.
  if (env.MASTER_PORT) return readInteger(env, 'MASTER_PORT', 1, LAST_PORT - 1) + 1;
  throw missing('SHARDWIRE_PORT or MASTER_PORT', 'Rank 0 listens on the first, or else on the port after the second');
}

function readInteger(env: Variables, name: string, min: number, max: number): number {
  const text = env[name] ?? '';
  const value = /^\s*\d+\s*$/.test(text) ? Number(text) : NaN;
  if (value >= min && value <= max) return value;
  throw invalidArgument(name, `an integer from ${min} to ${max}`, text);
}

function missing(name: string, advice: string): ShardwireError {
  return new ShardwireError('ERR_INVALID_ARGUMENT', `Cannot join a group: ${name} is not set. ${advice}.`);
}
