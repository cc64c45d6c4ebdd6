import { type ChildProcess, fork } from 'node:child_process';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Contender } from './contenders/contender.js';
import type { CpuTime, Side, Workload } from './side.js';

export const SMALL_MESSAGES: Workload = { messageBytes: 64, batch: 500_000 };
export const LARGE_MESSAGES: Workload = { messageBytes: 1 << 20, batch: 256 };
export const ROUND_TRIPS: Workload = { messageBytes: 64, batch: 1 };

export interface Figures {
  readonly messagesPerSecond: number;
  readonly bytesPerSecond: number;
  readonly medianUs: number;
  readonly p99Us: number;
  /** Of the two processes' application threads together. */
  readonly cpuNsPerByte: number;
}

class SideProcess {
  private readonly child: ChildProcess;
  private readonly pending = new Map<string, (result: never) => void>();

  constructor(contender: Contender, namespace: string | undefined) {
    const [execPath, ...execArgv] = [
      ...(namespace ? ['ip', 'netns', 'exec', namespace] : []),
      process.execPath,
      '--expose-gc',
    ];
    this.child = fork(new URL('side.js', import.meta.url), [JSON.stringify(contender)], { execPath, execArgv });
    this.child.on('message', ({ method, result }: { method: string; result: never }) =>
      this.pending.get(method)?.(result),
    );
    this.child.on('exit', (code, signal) => {
      if (code !== 0) throw new Error(`A ${contender.library} process failed with ${signal ?? code}.`);
    });
  }

  call<Method extends keyof Side>(
    method: Method,
    ...[argument]: Parameters<Side[Method]>
  ): Promise<Awaited<ReturnType<Side[Method]>>> {
    this.child.send({ method, argument });
    return new Promise((resolve) => this.pending.set(method, resolve));
  }

  stop(): void {
    this.child.disconnect();
  }
}

/** A contender's two processes, connected. */
export class Pair {
  private constructor(
    readonly server: SideProcess,
    readonly client: SideProcess,
    readonly medium: string,
  ) {}

  static async start(contender: Contender, namespaces?: { client: string; server: string }): Promise<Pair> {
    const server = new SideProcess(contender, namespaces?.server);
    const client = new SideProcess(contender, namespaces?.client);
    return new Pair(server, client, await client.call('connect', await server.call('listen')));
  }

  async measure(workload: Workload, durationMs: number): Promise<Figures> {
    await this.server.call('prepare', workload);
    await this.client.call('prepare', workload);
    const before = await this.cpuTimes();
    const { batches, meanMs, medianMs, p99Ms } = await this.client.call('measure', durationMs);
    const cpuMs = (await this.cpuTimes()).reduce(
      (sum, after, i) => sum + after.applicationThreadMs - before[i].applicationThreadMs,
      0,
    );
    const messagesPerSecond = (workload.batch * 1000) / meanMs;
    return {
      messagesPerSecond,
      bytesPerSecond: messagesPerSecond * workload.messageBytes,
      medianUs: medianMs * 1000,
      p99Us: p99Ms * 1000,
      cpuNsPerByte: (cpuMs * 1e6) / (batches * workload.batch * workload.messageBytes),
    };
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

  private cpuTimes(): Promise<CpuTime[]> {
    return Promise.all([this.server.call('cpuTime'), this.client.call('cpuTime')]);
  }
}
