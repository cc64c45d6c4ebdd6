import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Contender } from './contenders/contender.js';
import { listenOn } from './contenders/sockets.js';
import type { CpuTime } from './cpu-time.js';
import type { Workload } from './flow.js';
import type { Subject, Figures } from './metrics.js';
import { SideProcess } from './side-process.js';
import type { Side } from './side.js';

/** Commands that the two processes are started under. */
export interface Placement {
  readonly client: readonly string[];
  readonly server: readonly string[];
}
export const ANYWHERE: Placement = { client: [], server: [] };

/** Long enough that a batch's ack does not count, and short enough for a round to hold several. */
const BATCH_MS = 50;
/** Beyond a measurement's own time. */
const STALL_MS = 120_000;

const WITHOUT_ADDON = ['env', 'NODE_OPTIONS=--no-addons --disable-warning=SHARDWIRE_NO_ADDON'];
const SCRIPT = new URL('side.js', import.meta.url);

/** A contender's two processes, connected. */
export class Pair implements Subject {
  medium = '';
  private address = '';
  private connections = 0;
  private readonly batches = new Map<Workload, number>();

  private constructor(
    readonly name: string,
    readonly server: SideProcess<Side>,
    readonly client: SideProcess<Side>,
  ) {}

  static async start(contender: Contender, placement = ANYWHERE): Promise<Pair> {
    const channels = contender.library === 'child_process' ? await socketPair() : [];
    const flags = contender.library === 'shardwire' && contender.withoutAddon ? WITHOUT_ADDON : [];
    const pair = new Pair(
      nameOf(contender),
      new SideProcess(SCRIPT, forSide(contender, 'server'), [...placement.server, ...flags], channels.at(0)),
      new SideProcess(SCRIPT, forSide(contender, 'client'), [...placement.client, ...flags], channels.at(1)),
    );
    pair.address = await pair.server.call('listen');
    await pair.growTo(1);
    return pair;
  }

  /** A batch is then spread over that many connections. */
  async growTo(connections: number): Promise<void> {
    for (; this.connections < connections; this.connections++)
      this.medium = await this.client.call('connect', this.address);
  }

  async measure(workload: Workload, durationMs: number): Promise<Figures> {
    // With many connections the size of a batch decides the rate, so every contender gets the same.
    if (this.connections > 1) return this.run({ ...workload, batch: workload.batch / this.connections }, durationMs);
    const batch = this.batches.get(workload) ?? (await this.fitBatch(workload));
    this.batches.set(workload, batch);
    const figures = await this.run({ ...workload, batch }, durationMs);
    // It may have been fitted while V8 was still compiling.
    if (batch > 1) this.batches.set(workload, this.batchFor(workload, figures));
    return figures;
  }

  /** The share of a core that the busier process uses, all its threads counted, while nothing is sent. */
  async idleLoad(durationMs: number): Promise<number> {
    const before = await this.cpuTimes();
    await sleep(durationMs);
    return Math.max(...(await this.cpuTimes()).map((after, i) => after.processMs - before[i].processMs)) / durationMs;
  }

  stop(): void {
    this.client.stop();
    this.server.stop();
  }

  private async fitBatch(workload: Workload): Promise<number> {
    if (workload.batch === 1) return 1;
    const batch = Math.max(Math.ceil(workload.batch / 500), 2);
    return this.batchFor(workload, await this.run({ ...workload, batch }, BATCH_MS));
  }

  private batchFor({ batch }: Workload, { messagesPerSecond = 0 }: Figures): number {
    const fitting = Math.max((messagesPerSecond * BATCH_MS) / 1000, Math.min(batch, 32));
    return Math.max(Math.ceil(Math.min(fitting, batch)), 2);
  }

  private async run(workload: Workload, durationMs: number): Promise<Figures> {
    await this.server.call('prepare', workload);
    await this.client.call('prepare', workload);
    const before = await this.cpuTimes();
    const startMs = performance.now();
    const stall = setTimeout(() => {
      throw new Error(`${this.name} has stalled on ${JSON.stringify(workload)}.`);
    }, durationMs + STALL_MS);
    const { batches, meanMs, medianMs, p99Ms, p999Ms } = await this.client.call('measure', durationMs);
    if (workload.underBulk) await this.server.call('awaitEndOfBulk');
    clearTimeout(stall);
    const after = await this.cpuTimes();
    const elapsedMs = performance.now() - startMs;
    const messages = workload.batch * this.connections;
    const nsPerByte = (of: keyof CpuTime): number =>
      ((after[0][of] + after[1][of] - before[0][of] - before[1][of]) * 1e6) /
      (batches * messages * workload.messageBytes);
    const peaks = await Promise.all([this.server, this.client].map((side) => side.call('peakResidentBytes')));
    return {
      messagesPerSecond: (messages * 1000) / meanMs,
      medianUs: medianMs * 1000,
      p99Us: p99Ms * 1000,
      p999Us: p999Ms * 1000,
      applicationNsPerByte: nsPerByte('applicationThreadMs'),
      totalNsPerByte: nsPerByte('processMs'),
      serverLoad: (after[0].processMs - before[0].processMs) / elapsedMs,
      peakBytes: Math.max(...peaks),
      sharedBytes: await this.server.call('sharedBytes'),
    };
  }

  private cpuTimes(): Promise<CpuTime[]> {
    return Promise.all([this.server.call('cpuTime'), this.client.call('cpuTime')]);
  }
}

function forSide(contender: Contender, side: 'client' | 'server'): Contender {
  return contender.library === 'shardwire' && contender.attached !== side
    ? { ...contender, attached: undefined }
    : contender;
}

export function nameOf(contender: Contender): string {
  if (contender.library !== 'shardwire') return contender.library;
  if (contender.build) return 'the other build';
  const { device, sender, receiver, progress, rails = 1, attached, besideShared } = contender;
  const sharing = attached ? `attached ${attached}` : besideShared && 'beside a shared one';
  return [
    'shardwire',
    device,
    sender,
    receiver,
    progress,
    rails > 1 && `${rails} rails`,
    sharing,
    contender.encrypted && 'encrypted',
    contender.withoutAddon && 'no addon',
  ]
    .filter(Boolean)
    .join(' ');
}

async function socketPair(): Promise<Socket[]> {
  const server = createServer({ pauseOnConnect: true });
  const near = connect(await listenOn(server, undefined));
  const [[far]] = (await Promise.all([once(server, 'connection'), once(near, 'connect')])) as [[Socket], unknown];
  server.close();
  return [near, far];
}
