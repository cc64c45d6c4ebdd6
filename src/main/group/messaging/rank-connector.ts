import { asShardwireError, protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { monotonicMs, sleep } from '../../../shared/base/timers.js';
import { MIN_LINK_MESSAGE_BYTES } from '../../../shared/wire/collective.js';
import { decodeFrame, encodeFrame, type FieldValues, type Frame } from '../../../shared/wire/handshake.js';
import type { Connection, Decision } from '../../api.js';
import { formatAddress } from '../../cm/address.js';
import type { HandshakeContext } from '../../cm/transport-parameters.js';
import { PendingConnect } from '../../cm/pending-connect.js';
import { SocketListener } from '../../cm/listener.js';
import { EngineConnection } from '../../connection.js';
import { readFailure, readWhole } from '../bootstrap/failure.js';
import type { RankMap } from '../rank-map.js';

const ATTEMPTS = 3;
/** Long enough for the other members to report whether this one has left or been lost. */
const RETRY_MS = 400;
/** An attempt that took this long ran into a busy event loop, on either side, and counts less towards giving up. */
const SLOW_ATTEMPT_MS = 9000;
const SLOW_ATTEMPTS = 30;

/** Where a member listens. */
export interface RankAddress {
  /** Several if its address is link-local, and the interface unknown. */
  readonly hosts: readonly string[];
  readonly port: number;
}

/** A request with a `generation` is for the application's connection, and any other for the group's link. */
export interface ConnectorHandlers {
  /** Resolves to undefined to accept, or to the frame that goes back with the rejection. */
  decide(member: number, request: Frame): Promise<Buffer | undefined>;
  onConnection(connection: EngineConnection, member: number, request: Frame): void;
}

/**
 * A mesh's listener and outgoing connects. They use the engine's settings with the job's secret, which keeps other jobs
 * out.
 */
export class RankConnector {
  /** By member. */
  addresses: readonly RankAddress[] = [];
  private readonly userContext: HandshakeContext;
  private readonly linkContext: HandshakeContext;
  private readonly pendingConnects = new Set<PendingConnect>();
  private listener: SocketListener | undefined = undefined;
  private closeCause: Error | undefined = undefined;

  constructor(
    context: HandshakeContext,
    private readonly rankMap: RankMap,
    secret: Buffer,
  ) {
    const settings = { ...context.settings, secret, certificates: undefined };
    const maxMessageBytes = Math.max(settings.maxMessageBytes, MIN_LINK_MESSAGE_BYTES);
    this.userContext = { ...context, settings };
    this.linkContext = { ...context, settings: { ...settings, maxMessageBytes } };
  }

  /** Returns the port. */
  async listen(host: string, handlers: ConnectorHandlers): Promise<number> {
    const decide = async ({ privateData }: { privateData: Buffer }): Promise<Decision> => {
      const refusal = await handlers.decide(...this.readRequest(privateData));
      return { accept: !refusal, privateData: refusal };
    };
    const onConnection = (connection: Connection): void =>
      handlers.onConnection(EngineConnection.of(connection), ...this.readRequest(connection.privateData));
    this.listener = new SocketListener(this.linkContext, { host, decide }, onConnection);
    return (await this.listener.open()).port;
  }

  /** It has no deadline: the member answers when its event loop next turns. */
  async connect(member: number, request: FieldValues): Promise<EngineConnection> {
    if (this.closeCause) throw this.closeCause;
    const { hosts, port } = this.addresses[member];
    const privateData = encodeFrame('request', { ...request, member: this.rankMap.own, to: member });
    const context = 'generation' in request ? this.userContext : this.linkContext;
    const attempt = new PendingConnect(
      context,
      formatAddress(hosts[0], port),
      { privateData, timeoutMs: Infinity },
      hosts,
    );
    this.pendingConnects.add(attempt);
    void attempt.finished.then(() => this.pendingConnects.delete(attempt));
    try {
      return EngineConnection.of(await attempt.connection);
    } catch (error) {
      const refusal = error instanceof ShardwireError && error.privateData && decodeFrame(error.privateData);
      throw refusal ? readFailure(refusal) : error;
    }
  }

  async close(cause: Error): Promise<void> {
    this.closeCause = cause;
    for (const attempt of this.pendingConnects) attempt.abort(cause);
    this.listener?.abortHandshakes();
    await Promise.all([this.listener?.close(), ...[...this.pendingConnects].map((attempt) => attempt.finished)]);
  }

  private readRequest(privateData: Buffer): [member: number, request: Frame] {
    const { own, count } = this.rankMap;
    const request = readWhole(privateData);
    const [member, to] = [request.integer('member', 0, count - 1), request.integer('to', 0)];
    // All members have one secret, so TLS alone would let someone on the path lead a connection to another of them.
    if (to !== own || member === own) throw protocolError(`a connection for member ${to} has come to member ${own}`);
    return [member, request];
  }
}

/** Repeats an attempt to connect while `isWanted`, and throws the last error if it gives up. */
export async function withRetries<T>(attempt: () => Promise<T>, isWanted: () => boolean): Promise<T> {
  for (let strikes = 0; ;) {
    const startMs = monotonicMs();
    try {
      return await attempt();
    } catch (error) {
      strikes += monotonicMs() - startMs < SLOW_ATTEMPT_MS ? SLOW_ATTEMPTS / ATTEMPTS : 1;
      if (strikes >= SLOW_ATTEMPTS || !isWanted() || asShardwireError(error).code === 'ERR_NO_RESOURCES') throw error;
    }
    await sleep(RETRY_MS, undefined, { ref: false });
  }
}
