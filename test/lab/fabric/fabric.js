// A simulated InfiniBand subnet with the real OpenSM. Needs Debian's ibsim-utils, opensm and infiniband-diags.
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { basename, join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';

const here = (name) => fileURLToPath(new URL(name, import.meta.url));

/** Four adapters with an LMC of 2. h1 runs the manager, programs run on h2, and h2 and h3 share partition 0x8002. */
export const HOSTS = {
  h1: { lid: 4, gid: 'fe80::10:1' },
  h2: { lid: 12, gid: 'fe80::10:3' },
  h3: { lid: 16, gid: 'fe80::10:5' },
  h4: { lid: 20, gid: 'fe80::10:7' },
};

function findShim() {
  const shim = readdirSync('/usr/lib')
    .map((folder) => `/usr/lib/${folder}/umad2sim/libumad2sim.so`)
    .find(existsSync);
  if (!shim) throw new Error('This needs the packages ibsim-utils, opensm, infiniband-diags, ibacm and libibumad-dev.');
  return shim;
}

export class Fabric {
  folder = mkdtempSync(join(tmpdir(), 'shardwire-fabric-'));
  /** A command that starts a program on h2. The simulator's library leaves files in the working directory. */
  prefix = this.#prefixFor('h2');

  async start() {
    this.simulator = this.#spawn(this.#environment(), ['ibsim', '-s', here('fabric.net')]);
    const options = ['-Q', '-l', '2', '-P', here('partitions.conf'), '-f', 'log', '--dump_files_dir', '.'];
    this.manager = this.#spawn(this.#prefixFor('h1'), ['opensm', ...options]);
    await this.untilPathIs(true, HOSTS.h3.lid);
    return this;
  }

  async stop() {
    for (const child of [this.manager, this.simulator]) if (child?.kill('SIGKILL')) await once(child, 'exit');
    rmSync(this.folder, { recursive: true });
  }

  /** Resolves with what it printed, whatever its exit status. */
  run(...command) {
    const [file, ...args] = [...this.prefix, ...command];
    return promisify(execFile)(file, args, { timeout: 20_000 }).catch((failure) => failure);
  }

  /** saquery's first record, as its own names and text. Undefined if it has none. */
  async saquery(...args) {
    const [, first] = (await this.run('saquery', ...args.map(String))).stdout.split('PathRecord dump:');
    return first && Object.fromEntries([...first.matchAll(/(\w+)\.+(\S+)/g)].map(([, name, value]) => [name, value]));
  }

  async setLinked(host, isLinked) {
    this.simulator.stdin.write(`${isLinked ? 'ReLink' : 'Unlink'} "${host}"\n`);
    await this.untilPathIs(isLinked, HOSTS[host].lid);
  }

  async untilPathIs(isThere, lid) {
    const end = performance.now() + 30_000;
    while (Boolean(await this.saquery('--src-to-dst', `${HOSTS.h2.lid}:${lid}`)) !== isThere) {
      if (performance.now() > end) throw new Error(`The manager has not noticed what became of LID ${lid}.`);
      await sleep(50);
    }
  }

  #environment() {
    const { folder } = this;
    const variables = {
      PATH: `${process.env.PATH}:/usr/sbin`,
      IBSIM_SOCKNAME: basename(folder),
      OSM_CACHE_DIR: folder,
      OSM_TMP_DIR: folder,
    };
    return ['env', '-C', folder, ...Object.entries(variables).map((pair) => pair.join('='))];
  }

  #prefixFor(host) {
    return [...this.#environment(), `SIM_HOST=${host}`, `LD_PRELOAD=${findShim()}`];
  }

  #spawn([command, ...prefix], args) {
    return spawn(command, [...prefix, ...args], { stdio: ['pipe', 'ignore', 'ignore'] });
  }
}
