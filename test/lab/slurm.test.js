// @module-tag thorough
// Needs root, and Debian's slurmctld, slurmd and slurm-client. The cluster is one node, in a network namespace.
import { execFile, execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { hostname, tmpdir } from 'node:os';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, onTestFinished, test } from 'vitest';
import { until } from '../support/tools.js';
import { layCable } from './cable.js';

const TRAINING = [process.execPath, 'examples/training.js'];

async function startCluster() {
  // A missing program would otherwise show only as a timeout.
  for (const program of ['slurmctld', 'slurmd', 'sinfo']) execFileSync('which', [program]);
  // `ip netns exec` would hide the cgroups, which slurmd looks for.
  const [enter, ...namespace] = ['nsenter', `--net=/run/netns/${layCable().a.prefix.at(-1)}`];
  const folder = mkdtempSync(join(tmpdir(), 'shardwire-'));
  const env = { ...process.env, SLURM_CONF: join(folder, 'slurm.conf'), MASTER_ADDR: 'localhost', MASTER_PORT: 29_500 };
  const settings = `ClusterName=test
    SlurmctldHost=${hostname().split('.')[0]}(127.0.0.1)
    AuthType=auth/none
    CredType=cred/none
    ProctrackType=proctrack/linuxproc
    SlurmdParameters=config_overrides
    StateSaveLocation=${folder}
    SlurmdSpoolDir=${folder}
    SlurmctldPidFile=${folder}/slurmctld.pid
    SlurmdPidFile=${folder}/slurmd.pid
    NodeName=node NodeAddr=127.0.0.1 CPUs=4
    PartitionName=all Nodes=node Default=YES\n`;
  writeFileSync(env.SLURM_CONF, settings);
  const daemons = [['slurmctld'], ['slurmd', '-N', 'node']].map((command) =>
    spawn(enter, [...namespace, ...command, '-D'], { env, stdio: 'ignore' }),
  );
  onTestFinished(async () => {
    for (const daemon of daemons) if (daemon.kill()) await once(daemon, 'exit');
    rmSync(folder, { recursive: true });
  });
  const run = async (...command) =>
    (await promisify(execFile)(enter, [...namespace, ...command], { env, timeout: 40_000 })).stdout;
  await until(async () => (await run('sinfo').catch(() => '')).includes('idle'));
  return { run, folder };
}

test("srun's tasks are one group, with PMI and without, and a batch script is a group of one", async () => {
  const { run, folder } = await startCluster();
  for (const mpi of ['pmi2', 'none'])
    expect(await run('srun', `--mpi=${mpi}`, '-n', '4', ...TRAINING)).toMatch(/^4 ranks learn[^\n]*\n$/);
  const output = join(folder, 'output');
  await run('sbatch', '-n', '4', '-o', output, '--wrap', TRAINING.join(' '));
  await until(async () => (await run('squeue', '--noheader')) === '');
  expect(readFileSync(output, 'utf8')).toMatch(/^1 ranks learn/);
});
