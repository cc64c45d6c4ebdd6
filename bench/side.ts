// One of a contender's two processes. The parent calls `Side`'s methods over the IPC channel.
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Bench } from 'tinybench';
import type { Contender, Library, Pipe } from './contenders/contender.js';
import { shardwire } from './contenders/shardwire.js';
import { tunedNet } from './contenders/tuned-net.js';
import { Payloads } from './payloads.js';

/** The client sends `batch` messages and waits for one reply: an echo if that is 1, else a receipt. */
export interface Workload {
  readonly messageBytes: number;
  readonly batch: number;
}

export interface Timing {
  readonly batches: number;
  readonly meanMs: number;
  readonly medianMs: number;
  readonly p99Ms: number;
}

export interface CpuTime {
  readonly applicationThreadMs: number;
  readonly processMs: number;
}

const RECEIPT = new Uint8Array(8);

export class Side {
  private pipe!: Pipe;
  private readonly payloadsBySize = new Map<number, Payloads>();
  private payloads = new Payloads(1);
  private batch = 1;
  private untilReply = 1;
  private onReply = (): void => undefined;

  constructor(private readonly library: Library) {}

  async listen(): Promise<string> {
    const { address, pipe } = await this.library.listen((message) => {
      this.payloads.check(message);
      if (--this.untilReply > 0) return;
      this.untilReply = this.batch;
      this.pipe.send(this.batch === 1 ? this.payloads.next() : RECEIPT);
    });
    void pipe.then((accepted) => (this.pipe = accepted));
    return address;
  }

  /** Returns the medium in use. */
  async connect(address: string): Promise<string> {
    this.pipe = await this.library.connect(address, (reply) => {
      if (this.batch === 1) this.payloads.check(reply);
      this.onReply();
    });
    return this.pipe.medium;
  }

  prepare({ messageBytes, batch }: Workload): void {
    this.payloads = this.payloadsBySize.get(messageBytes) ?? new Payloads(messageBytes);
    this.payloadsBySize.set(messageBytes, this.payloads.rewound());
    this.batch = this.untilReply = batch;
  }

  async measure(durationMs: number): Promise<Timing> {
    const bench = new Bench({ time: durationMs, iterations: 1, warmup: false, throws: true });
    bench.add('batch', this.batch === 1 ? () => this.roundTrip() : () => this.sendBatch(), { async: true });
    const [{ result }] = await bench.run();
    if (result.state !== 'completed') throw new Error(`The measurement ended as ${result.state}.`);
    const { samplesCount, mean, p50, p99 } = result.latency;
    return { batches: samplesCount, meanMs: mean, medianMs: p50, p99Ms: p99 };
  }

  cpuTime(): CpuTime {
    const [runNs] = readFileSync('/proc/thread-self/schedstat', 'utf8').split(' ');
    const { user, system } = process.cpuUsage();
    return { applicationThreadMs: Number(runNs) / 1e6, processMs: (user + system) / 1000 };
  }

  /** Returns how many milliseconds that took. */
  async crowd(count: number): Promise<number> {
    const start = performance.now();
    await this.library.crowd?.(count);
    return performance.now() - start;
  }

  async residentBytes(): Promise<number> {
    for (let pass = 0; pass < 3; pass++) await sleep(20, globalThis.gc?.());
    return process.memoryUsage.rss();
  }

  /** For the server: the most milliseconds between two messages, in the time to come. */
  async longestPause(durationMs: number): Promise<number> {
    let longestMs = 0;
    let seen = this.untilReply;
    for (let now = performance.now(), since = now, end = now + durationMs; now < end;) {
      await sleep(1);
      now = performance.now();
      longestMs = Math.max(longestMs, now - since);
      if (seen !== this.untilReply) [seen, since] = [this.untilReply, now];
    }
    return longestMs;
  }

  private roundTrip(): Promise<void> {
    return new Promise((resolve) => {
      this.onReply = resolve;
      this.pipe.send(this.payloads.next());
    });
  }

  private async sendBatch(): Promise<void> {
    const replied = new Promise<void>((resolve) => (this.onReply = resolve));
    for (let left = this.sendUntilFull(this.batch); left > 0; left = this.sendUntilFull(left)) await this.pipe.drain();
    await replied;
  }

  /** Returns how many are left. */
  private sendUntilFull(count: number): number {
    const { pipe, payloads } = this;
    let left = count;
    while (left > 0) {
      left--;
      if (!pipe.send(payloads.next())) break;
    }
    return left;
  }
}

async function libraryOf(contender: Contender): Promise<Library> {
  const { host = '127.0.0.1' } = contender;
  if (contender.library === 'node:net') return tunedNet(contender.socket, host);
  if (contender.library === 'udx-native') return (await import('./contenders/udx.js')).udx(host);
  const { device, progress, rails } = contender;
  return shardwire({ devices: device ? [device] : undefined, progress, rails }, host);
}

const side = new Side(await libraryOf(JSON.parse(process.argv[2]) as Contender));
process.on('message', ({ method, argument }: { method: keyof Side; argument: never }) => {
  void Promise.resolve(side[method](argument)).then((result) => process.send?.({ method, result }));
});
process.on('disconnect', () => process.exit());
