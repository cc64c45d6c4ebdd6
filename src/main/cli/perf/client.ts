import { createHistogram } from 'node:perf_hooks';
import { protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { monotonicMs } from '../../../shared/base/timers.js';
import type { Stream } from '../../../shared/channel/api.js';
import type { Connection } from '../../api.js';
import { PerfStream } from './protocol.js';

const REPORT_EVERY_MS = 200;
/** Sent between two reads of the clock. */
const BURST_BYTES = 256 * 1024;

export interface Flow {
  readonly messageBytes: number;
  readonly messagesPerSecond: number;
  readonly bytesPerSecond: number;
}

export interface RoundTrips {
  readonly messageBytes: number;
  readonly count: number;
  readonly p50Us: number;
  readonly p99Us: number;
  readonly p999Us: number;
}

/** Called a few times a second, with the fraction of the time that has passed and the figures so far. */
export type Progress<Figures> = (share: number, figures: Figures) => void;

/** Measures one connection to `shardwire perf serve`. */
export class PerfClient {
  private readonly echo: Stream;
  private readonly sink: Stream;
  private waiter: { resolve(reply: Buffer): void; reject(cause: Error): void } | undefined = undefined;
  private failure: ShardwireError | undefined = undefined;

  constructor(
    connection: Connection,
    private readonly durationMs: number,
  ) {
    this.echo = connection.stream(PerfStream.Echo);
    this.sink = connection.stream(PerfStream.Sink);
    for (const stream of [this.echo, this.sink]) {
      stream.onMessage((reply) => this.waiter?.resolve(reply));
      void stream.ended.then((cause) => {
        this.failure ??= cause ?? new ShardwireError('ERR_CLOSED', 'The server has closed the connection.');
        this.waiter?.reject(this.failure);
      });
    }
  }

  /** The time runs until the server has confirmed every byte. */
  async measureFlow(messageBytes: number, onProgress: Progress<Flow>): Promise<Flow> {
    const { sink } = this;
    const message = Buffer.alloc(messageBytes, 'shardwire');
    const burst = Math.ceil(BURST_BYTES / messageBytes);
    const start = monotonicMs();
    let count = 0;
    const figures = (): Flow => {
      const messagesPerSecond = (1000 * count) / (monotonicMs() - start);
      return { messageBytes, messagesPerSecond, bytesPerSecond: messagesPerSecond * messageBytes };
    };
    await this.repeat(figures, onProgress, async () => {
      for (const end = count + burst; count < end; count++) if (!sink.send(message)) await sink.drain();
    });
    const confirmed = String(await this.ask(sink, ''));
    if (confirmed !== String(count * messageBytes)) throw protocolError('it counted other bytes than were sent');
    return figures();
  }

  async measureRoundTrips(messageBytes: number, onProgress: Progress<RoundTrips>): Promise<RoundTrips> {
    const message = Buffer.alloc(messageBytes);
    const timesNs = createHistogram();
    const figures = (): RoundTrips => {
      const [p50Us, p99Us, p999Us] = [50, 99, 99.9].map((share) => timesNs.percentile(share) / 1000);
      return { messageBytes, count: timesNs.count, p50Us, p99Us, p999Us };
    };
    await this.repeat(figures, onProgress, async () => {
      message[0]++;
      const start = monotonicMs();
      const echoed = await this.ask(this.echo, message);
      timesNs.record(Math.ceil(1e6 * (monotonicMs() - start)) || 1);
      if (!echoed.equals(message)) throw protocolError('its echo differs from the message');
    });
    return figures();
  }

  private async repeat<F>(figures: () => F, onProgress: Progress<F>, step: () => Promise<void>): Promise<void> {
    const start = monotonicMs();
    for (let spentMs = 0, reportedMs = 0; spentMs < this.durationMs; spentMs = monotonicMs() - start) {
      await step();
      if (spentMs - reportedMs < REPORT_EVERY_MS) continue;
      reportedMs = spentMs;
      onProgress(spentMs / this.durationMs, figures());
    }
  }

  private ask(stream: Stream, message: Uint8Array | string): Promise<Buffer> {
    return new Promise((resolve, reject) => {
      if (this.failure) return reject(this.failure);
      this.waiter = { resolve, reject };
      stream.send(message);
    });
  }
}
