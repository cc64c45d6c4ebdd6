import { checkDeadline, type Deadline, withDefaultTimeout } from '../shared/base/deadline.js';
import { invalidArgument, ShardwireError } from '../shared/base/errors.js';
import type { RemoteRegion, Stream, Traffic } from '../shared/channel/api.js';
import { StreamChannel } from '../shared/channel/channel.js';
import type { LinkEnd } from '../shared/shard/link-end.js';
import { KEY_BYTES } from '../shared/wire/one-sided.js';
import type { Connection, ConnectionStats, DeviceKind, Exposure, Region } from './api.js';
import type { Agreement } from './cm/agreement.js';
import { RegionExposure } from './exposure.js';
import { OwnedRegion } from './region.js';

export const CLOSE_TIMEOUT_MS = 30_000;

export class EngineConnection implements Connection {
  readonly remoteAddress: string;
  readonly privateData: Buffer;
  readonly device: DeviceKind;
  readonly skipped: Connection['skipped'];
  readonly closed: Promise<ShardwireError | undefined>;
  readonly #link: LinkEnd;
  readonly #channel: StreamChannel;
  readonly #exposures = new Set<RegionExposure>();

  /** `onClosed` is called before `closed` resolves. */
  constructor(agreement: Agreement, maxQueuedBytes: number, onClosed: (traffic: Traffic) => void) {
    const { link, maxMessageBytes, isConnectingSide } = agreement;
    this.remoteAddress = agreement.remoteAddress;
    this.privateData = agreement.privateData;
    this.device = agreement.device;
    this.skipped = agreement.skipped;
    this.#link = link;
    this.#channel = new StreamChannel(link, { maxMessageBytes, maxQueuedBytes }, isConnectingSide);
    this.closed = this.#channel.closed.then(async (cause) => {
      await Promise.all([...this.#exposures].map((exposure) => exposure.cutOff()));
      onClosed(this.#channel.stats());
      return cause;
    });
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

  openRegion(key: Uint8Array, options?: Deadline): Promise<RemoteRegion> {
    return this.#channel.openRegion(key, options);
  }

  expose(region: Region, access: 'read' | 'readwrite'): Exposure {
    if (!(region instanceof OwnedRegion))
      throw invalidArgument('region', 'the result of allocate() in this thread', region);
    if (!['read', 'readwrite'].includes(access)) throw invalidArgument('access', "'read' or 'readwrite'", access);
    // As with `send`, a peer that has gone is no mistake of the caller's. This key opens nothing.
    if (!this.#link.isUp) return { key: new Uint8Array(KEY_BYTES), revoke: () => Promise.resolve() };
    return region.expose(access === 'readwrite', (grant, guard, onOver) => {
      const exposure = new RegionExposure(this.#link.expose(grant), guard, () => {
        this.#exposures.delete(exposure);
        onOver();
      });
      this.#exposures.add(exposure);
      return exposure;
    });
  }

  stats(): ConnectionStats {
    const traffic = this.#channel.stats();
    const { isUp, bytesSent } = this.#link;
    // shm and tcp lose nothing on the way, so nothing is ever sent twice.
    return {
      ...traffic,
      bytesPulled: this.#channel.pulls.bytesPulled,
      links: [{ device: this.device, up: isUp, bytesSent, retransmits: 0 }],
    };
  }

  async close(options?: Deadline): Promise<void> {
    checkDeadline(options);
    await this.#channel.close(withDefaultTimeout(options, CLOSE_TIMEOUT_MS)).finally(() => this.closed);
  }

  destroy(): void {
    this.#channel.fail(new ShardwireError('ERR_CLOSED', 'The connection was destroyed by this side.'));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // The cause stays available from `closed`.
    await this.close().catch(() => undefined);
  }
}
