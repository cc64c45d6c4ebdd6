import { checkDeadline, type Deadline, withDefaultTimeout } from '../shared/base/deadline.js';
import { ShardwireError } from '../shared/base/errors.js';
import type { Stream, Traffic } from '../shared/channel/api.js';
import { StreamChannel } from '../shared/channel/channel.js';
import type { LinkEnd } from '../shared/shard/link-end.js';
import type { Connection, ConnectionStats, DeviceKind } from './api.js';
import type { Agreement } from './cm/agreement.js';

export const CLOSE_TIMEOUT_MS = 30_000;

export class EngineConnection implements Connection {
  readonly remoteAddress: string;
  readonly privateData: Buffer;
  readonly device: DeviceKind;
  readonly skipped: Connection['skipped'];
  readonly closed: Promise<ShardwireError | undefined>;
  readonly #link: LinkEnd;
  readonly #channel: StreamChannel;

  /** `onClosed` is called before `closed` resolves. */
  constructor(agreement: Agreement, maxQueuedBytes: number, onClosed: (traffic: Traffic) => void) {
    const { link, maxMessageBytes, isConnectingSide } = agreement;
    this.remoteAddress = agreement.remoteAddress;
    this.privateData = agreement.privateData;
    this.device = agreement.device;
    this.skipped = agreement.skipped;
    this.#link = link;
    this.#channel = new StreamChannel(link, { maxMessageBytes, maxQueuedBytes }, isConnectingSide);
    this.closed = this.#channel.closed;
    void this.closed.then(() => onClosed(this.#channel.stats()));
  }

  stream(id?: number): Stream {
    return this.#channel.stream(id);
  }

  openStream(): Stream {
    return this.#channel.openStream();
  }

  onStream(handler: (stream: Stream) => void): void {
    this.#channel.onStream(handler);
  }

  stats(): ConnectionStats {
    const traffic = this.#channel.stats();
    const { isUp, bytesSent } = this.#link;
    // shm and tcp lose nothing on the way, so nothing is ever sent twice.
    return { ...traffic, links: [{ device: this.device, up: isUp, bytesSent, retransmits: 0 }] };
  }

  async close(options?: Deadline): Promise<void> {
    checkDeadline(options);
    await this.#channel.close(withDefaultTimeout(options, CLOSE_TIMEOUT_MS));
  }

  destroy(): void {
    this.#channel.fail(new ShardwireError('ERR_CLOSED', 'The connection was destroyed by this side.'));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // The cause stays available from `closed`.
    await this.close().catch(() => undefined);
  }
}
