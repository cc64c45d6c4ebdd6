import type { X509Certificate } from 'node:crypto';
import { checkDeadline, type Deadline, watchDeadline, withDefaultTimeout } from '../shared/base/deadline.js';
import { invalidArgument, ShardwireError } from '../shared/base/errors.js';
import { queueMicrotask } from '../shared/base/timers.js';
import type { Data, RemoteRegion, RequestHandler, RequestHandlerOptions, Stream } from '../shared/channel/api.js';
import { StreamChannel } from '../shared/channel/channel.js';
import type { DeliveryReport } from '../shared/channel/delivery-failures.js';
import type { Caller } from '../shared/channel/requests/caller.js';
import { RequestCounter } from '../shared/channel/requests/host.js';
import { Requests } from '../shared/channel/requests/requests.js';
import { LAST_NUMBERED_STREAM, StreamClass } from '../shared/channel/stream-ids.js';
import { needsAddon } from '../shared/native/addon.js';
import { ENGINE_LANE } from '../shared/sharing/lane.js';
import type { LaneChannel } from '../shared/sharing/thread/lane-channel.js';
import { CloseKind } from '../shared/wire/abort.js';
import { KEY_BYTES } from '../shared/wire/one-sided.js';
import type { ChannelHandle, Connection, ConnectionStats, DeviceKind, Exposure, Region } from './api.js';
import type { HandshakeResult } from './cm/transport-parameters.js';
import type { Settings } from './settings.js';
import { EngineLink } from './shards/engine-link.js';
import { RegionExposure } from './regions/exposure.js';
import type { RailSet } from './rails/rail-set.js';
import { OwnedRegion } from './regions/region.js';
import { Sharing } from './threads/sharing.js';

export const CLOSE_TIMEOUT_MS = 30_000;

/** The error with which a close reports messages that were dropped before it. */
export function explainUndelivered({ unreported: cause }: DeliveryReport): ShardwireError | undefined {
  return (
    cause &&
    new ShardwireError(cause.code, `Not all that was sent is known to have arrived. ${cause.message}`, { cause })
  );
}

/** What an engine's close reports for one connection. It holds no reference to the connection. */
export interface CloseResult {
  readonly failure: Error | undefined;
  readonly deliveryFailures: DeliveryReport;
}

/** A connection on the engine thread. Its static methods are for the engine and groups, and not public. */
export class EngineConnection implements Connection {
  readonly remoteAddress: string;
  readonly privateData: Buffer;
  readonly device: DeviceKind;
  readonly cipher: string | undefined;
  readonly peerCertificate: X509Certificate | undefined;
  readonly skipped: Connection['skipped'];
  readonly closed: Promise<ShardwireError | undefined>;
  readonly #link: HandshakeResult['link'];
  readonly #rails: RailSet | undefined;
  readonly #channel: StreamChannel;
  readonly #exposures = new Set<RegionExposure>();
  readonly #isConnectingSide: boolean;
  readonly #spinUs: number;
  readonly #deviceKind: string;
  /** By `RequestCounter`, of this thread. */
  readonly #requestCounts = [0, 0, 0];
  #draining: Promise<unknown> | undefined;
  #madeRequests: Requests | undefined;
  #sharing: Sharing | undefined;
  #closedHere = false;
  #closeKind = CloseKind.Finishing;
  #isDestroyed = false;
  #isNew = true;

  /** `onClosed` is called before `closed` resolves. */
  constructor(
    established: HandshakeResult,
    { maxQueuedBytes, spinUs }: Settings,
    onClosed: (cause: ShardwireError | undefined) => void,
  ) {
    const { link, maxMessageBytes, isConnectingSide } = established;
    this.remoteAddress = established.remoteAddress;
    this.privateData = established.privateData;
    this.device = established.device.reportedAs ?? established.device.kind;
    this.#deviceKind = established.device.kind;
    this.cipher = established.cipher;
    this.peerCertificate = established.peerCertificate;
    this.skipped = established.skipped;
    this.#link = link;
    this.#rails = established.rails;
    this.#isConnectingSide = isConnectingSide;
    this.#spinUs = spinUs;
    this.#channel = new StreamChannel(link, { maxMessageBytes, maxQueuedBytes }, isConnectingSide);
    this.#channel.remoteAddress = this.remoteAddress;
    queueMicrotask(() => (this.#isNew = false));
    this.closed = this.#channel.closed.then(async (ownCause) => {
      const finishing = this.#sharing?.finish(ownCause) ?? ownCause;
      await Promise.all([...this.#exposures].map((exposure) => exposure.cutOff()));
      const cause = await finishing;
      onClosed(cause);
      return cause;
    });
  }

  request(method: string, data: Data, options?: Deadline): Promise<Buffer> {
    return this.#requests.request(method, data, options);
  }

  onRequest(handler: RequestHandler, options?: RequestHandlerOptions): void {
    this.#requests.onRequest(handler, options);
  }

  stream(id?: number): Stream {
    return this.#streams.stream(id);
  }

  openStream(): Stream {
    return this.#streams.openStream();
  }

  onStream(handler: (stream: Stream) => void): void {
    this.#streams.onStream(handler);
  }

  openRegion(key: Uint8Array, options?: Deadline): Promise<RemoteRegion> {
    if (!(this.#link instanceof EngineLink)) return Promise.reject(needsAddon('A region'));
    return this.#channel.openRegion(key, options);
  }

  expose(region: Region, access: 'read' | 'readwrite'): Exposure {
    const link = this.#link;
    if (!(link instanceof EngineLink)) throw needsAddon('A region');
    if (!(region instanceof OwnedRegion))
      throw invalidArgument('region', 'the result of allocate() in this thread', region);
    if (!['read', 'readwrite'].includes(access)) throw invalidArgument('access', "'read' or 'readwrite'", access);
    // As with `send`, a lost peer is not the caller's mistake, so nothing is thrown. This key opens nothing.
    if (!link.isUp) return { key: new Uint8Array(KEY_BYTES), revoke: () => Promise.resolve() };
    return region.expose(access === 'readwrite', (grant, guard, onOver) => {
      const exposure = new RegionExposure(link.shardControl.expose(grant), guard, () => {
        this.#exposures.delete(exposure);
        onOver();
      });
      this.#exposures.add(exposure);
      return exposure;
    });
  }

  share(): ChannelHandle {
    if (!(this.#link instanceof EngineLink)) throw needsAddon('Sharing a connection');
    if (this.#closedHere && !this.#sharing) throw new ShardwireError('ERR_CLOSED', 'Cannot share after close().');
    const info = {
      isConnectingSide: this.#isConnectingSide,
      deviceKind: this.#deviceKind,
      remoteAddress: this.remoteAddress,
      spinUs: this.#spinUs,
    };
    this.#sharing ??= new Sharing(this.#channel, this.#link, info, this.#isNew);
    return this.#sharing.handle;
  }

  stats(): ConnectionStats {
    const stats = EngineConnection.counts(this);
    return { ...stats, links: this.#rails?.stats() ?? [{ ...stats.links[0], ...this.#link.metrics }] };
  }

  async close(options?: Deadline): Promise<void> {
    checkDeadline(options);
    const { failure } = await this.#shutDown(options);
    const error = failure ?? explainUndelivered(this.#deliveryFailures);
    this.#deliveryFailures.clear();
    if (error) throw error;
  }

  destroy(): void {
    this.#isDestroyed = true;
    // Even if the connection is already lost: the application has abandoned its messages.
    this.#deliveryFailures.clear();
    EngineConnection.fail(this, new ShardwireError('ERR_CLOSED', 'The connection was destroyed by this side.'));
  }

  /** It may run after a throw, so it finishes no stream. The cause of a failure stays available from `closed`. */
  async [Symbol.asyncDispose](): Promise<void> {
    EngineConnection.finishNothing(this);
    await this.#shutDown(undefined);
  }

  async #shutDown(options: Deadline | undefined): Promise<{ failure: Error | undefined; isExpiry: boolean }> {
    const kind = this.#closeKind;
    this.#closedHere = true;
    const closer = this.#sharing ?? this.#channel;
    const draining = (this.#draining = this.#drainRequests());
    let isDraining = draining !== undefined;
    let expiry: Error | undefined;
    const stopWatching = watchDeadline(
      withDefaultTimeout(options, CLOSE_TIMEOUT_MS),
      () => `the connection to close: ${isDraining ? 'requests were still under way' : closer.describeUndelivered()}`,
      (error) => {
        expiry = error;
        EngineConnection.fail(
          this,
          error instanceof ShardwireError ? error : new ShardwireError('ERR_CLOSED', 'The close was aborted.'),
        );
      },
    );
    if (draining) await draining;
    isDraining = false;
    closer.beginClose(kind);
    const cause = await this.closed;
    stopWatching();
    const explain = ({ code, message }: ShardwireError): Error =>
      new ShardwireError(code, `${message} At that time ${closer.describeUndelivered()}.`, { cause });
    return { failure: cause && (expiry ?? explain(cause)), isExpiry: expiry !== undefined };
  }

  /** Undefined if no thread has any under way. */
  #drainRequests(): Promise<unknown> | undefined {
    const activity = this.#madeRequests?.activity;
    const ofOthers = this.#sharing?.drain();
    if (!ofOthers && !activity?.count) return undefined;
    return Promise.race([Promise.all([ofOthers, activity?.idle()]), this.closed]);
  }

  static isConnectingSide(connection: EngineConnection): boolean {
    return connection.#isConnectingSide;
  }

  /** For one that is closing. Undefined if it has had no requests to wait for. */
  static draining(connection: EngineConnection): Promise<unknown> | undefined {
    return connection.#draining;
  }

  /** For a client. */
  static callerOf(connection: EngineConnection): Caller {
    return connection.#requests.caller;
  }

  /** For an engine's close: a failure counts only if it may have lost messages, or the deadline has passed. */
  static async closeWithEngine(connection: EngineConnection, deadline: Deadline): Promise<CloseResult | undefined> {
    const { hasFailed } = connection.#streams;
    const { failure, isExpiry } = await connection.#shutDown(deadline);
    if (connection.#isDestroyed || (hasFailed && !connection.#isConnectingSide)) return undefined;
    const deliveryFailures = connection.#deliveryFailures;
    return { failure: isExpiry || deliveryFailures.unreported ? failure : undefined, deliveryFailures };
  }

  /** For a closed connection: the delivery failures that its engine's close must still report. */
  static reportForEngine(connection: EngineConnection): DeliveryReport | undefined {
    return connection.#isConnectingSide && !connection.#isDestroyed ? connection.#deliveryFailures : undefined;
  }

  /** For a disposal: a close from now on delivers what was sent, but leaves every stream unfinished. */
  static finishNothing(connection: EngineConnection): void {
    connection.#closeKind = CloseKind.Aborting;
  }

  static fail(connection: EngineConnection, cause: ShardwireError): void {
    connection.#channel.deferred.stopWaiting();
    connection.#sharing?.channel?.deferred.stopWaiting();
    (connection.#sharing ?? connection.#channel).fail(cause);
  }

  /** The subset of `stats` that needs no system call. */
  static counts(connection: EngineConnection): ConnectionStats {
    const channel = connection.#channel;
    const { isUp, bytesSent, retransmits } = connection.#link;
    const stats = {
      ...channel.stats(),
      creditStalls: channel.outbound.creditStalls,
      streamResets: channel.streams.resetCount,
      openStreams: channel.streams.openCount,
      queuedBytes: channel.queuedBytes,
      unreadBytes: channel.credit.waitingBytes,
      requestsSent: connection.#requestCounts[RequestCounter.Sent],
      requestsFailed: connection.#requestCounts[RequestCounter.Failed],
      requestsServed: connection.#requestCounts[RequestCounter.Served],
      bytesPulled: channel.pulls.bytesPulled,
      links: [{ device: connection.device, up: isUp, bytesSent, retransmits }],
    };
    connection.#sharing?.addTo(stats);
    return stats;
  }

  static of(connection: Connection): EngineConnection {
    if (connection instanceof EngineConnection) return connection;
    throw invalidArgument('connection', "one of an engine's", connection);
  }

  /** For a group: one of the reserved streams above the application's numbered ones. */
  static innerStream(connection: EngineConnection, index: number): Stream {
    return connection.#streams.fixedStream(LAST_NUMBERED_STREAM + 1 + index);
  }

  /** For a group or a client: whether the connection accepts no more messages. */
  static isEnding(connection: EngineConnection): boolean {
    return connection.#closedHere || connection.#streams.isEnding;
  }

  /** For a group: whether sends may be queued. Other threads may add to a shared connection at any time. */
  static mayHaveQueued(connection: EngineConnection): boolean {
    return connection.#sharing !== undefined || connection.#channel.queuedBytes > 0;
  }

  get #requests(): Requests {
    return (this.#madeRequests ??= new Requests({
      limits: this.#channel.limits,
      handlerId: ENGINE_LANE,
      handlerCount: () => Math.max(this.#sharing?.state.handlerCount ?? 0, 1),
      isDraining: () => this.#closedHere,
      isEnding: () => this.#streams.isEnding,
      openRequestStreams: (count) => this.#streams.openStreams(StreamClass.Requests, count),
      acceptRequestStreams: (handler) => this.#streams.acceptStreams(StreamClass.Requests, handler),
      // A close asks this thread's requests themselves.
      setBusy: () => undefined,
      endBatch: () => (this.#sharing ? undefined : this.#channel.outbound.writer.endTurn()),
      countRequest: (counter) => this.#requestCounts[counter]++,
    }));
  }

  get #deliveryFailures(): DeliveryReport {
    return this.#sharing?.state ?? this.#channel.deliveryFailures;
  }

  get #streams(): StreamChannel | LaneChannel {
    return this.#sharing?.channel ?? this.#channel;
  }
}
