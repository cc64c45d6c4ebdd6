import type { Socket } from 'node:net';
import { checkOptions, isObject } from '../../shared/base/checks.js';
import { Deferred } from '../../shared/base/deferred.js';
import {
  asShardwireError,
  invalidArgument,
  messageOf,
  protocolError,
  ShardwireError,
  throwLater,
} from '../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../shared/base/timers.js';
import { TOKEN_BYTES } from '../../shared/channel/path-test.js';
import type { Answer, Device, DeviceAcceptor, LinkSetup } from '../../shared/devices/device.js';
import type { Frame } from '../../shared/wire/handshake.js';
import type { Connection, Decision, ListenOptions } from '../api.js';
import { publishRefusal } from '../diagnostics.js';
import { listPorts, pairPorts, writePlan } from '../rails/plan.js';
import type { RailSet } from '../rails/rail-set.js';
import {
  checkPrivateData,
  type HandshakeContext,
  readParameters,
  type TransportParameters,
} from './transport-parameters.js';
import { checkSpareDescriptors } from './descriptors.js';
import type { Authenticator } from './authentication.js';
import { Handshake, NOT_LISTED_BY_PEER } from './handshake.js';

/** Applies once until the client's request, and again to all that follows the decision. */
const CLIENT_TIMEOUT_MS = 10_000;
const DECISION_TIMEOUT_MS = 120_000;
const MAX_OFFERS = 32;

/** What a server handshake needs of its listener. */
export interface ListenerContext {
  /** The bonds of the listener's connections, by id. */
  readonly bonds: Map<string, RailSet>;
  readonly authenticator: Authenticator;
  readonly decide: ListenOptions['decide'];
  readonly onConnection: (connection: Connection) => void;
  /** Accepts rails on that address too, at the listener's own port. False if it cannot. */
  readonly listenOn: (address: string) => Promise<boolean>;
}

/** The listening socket that a client has come in by. */
export interface AcceptContext {
  readonly acceptors: ReadonlyMap<Device, DeviceAcceptor>;
  readonly isForRails: boolean;
  /** The acceptors' port, if the socket's is shared among processes. Otherwise 0. */
  readonly ownPort: number;
  /** If it is a Unix socket. */
  readonly path?: string;
}

/**
 * The server side of a handshake: it authenticates the client, asks `decide`, answers offers and tests the link. A
 * failure costs only this handshake's socket.
 */
export class ServerHandshake extends Handshake {
  /** Resolves when the handshake has released everything. */
  readonly finished: Promise<void>;
  private readonly disconnected = new Deferred<undefined>();
  private timer: NodeJS.Timeout | undefined = undefined;
  private connected = false;
  /** Why each device kind that was offered failed. */
  private readonly failures = new Map<string, string>();
  private readonly tokens = new Set<string>();

  constructor(
    context: HandshakeContext,
    socket: Socket,
    private readonly accepted: AcceptContext,
    private readonly listener: ListenerContext,
    private readonly onRequest: () => void,
  ) {
    super(context, false);
    this.listenerPort = accepted.ownPort;
    this.begin(socket, accepted.path);
    this.control.socket.once('close', () => this.disconnected.resolve(undefined));
    this.finished = this.run()
      .catch((error: unknown) => {
        publishRefusal(this.remoteAddress, asShardwireError(error));
        return this.control.sendError(error);
      })
      .finally(() => {
        clearTimeout(this.timer);
        this.hangUp(socket);
      });
  }

  /** During the path test the client may already consider itself connected. */
  get isTestingPath(): boolean {
    return this.pathTest !== undefined;
  }

  protected explainDisconnect(): Error {
    return new ShardwireError('ERR_PEER_LOST', 'The client hung up during the handshake.');
  }

  private readonly onConnected = (connection: Connection): void => {
    this.connected = true;
    try {
      this.listener.onConnection(connection);
    } catch (thrown) {
      throwLater(thrown);
    }
  };

  private async run(): Promise<void> {
    const { control } = this;
    this.setTimeLimit(CLIENT_TIMEOUT_MS);
    const { session, bondId } = await this.listener.authenticator.authenticate(control);
    this.session = session;
    if (bondId !== undefined || this.accepted.isForRails) return this.admitRail(bondId ?? '');
    const parameters = readParameters(await control.receive('request'));
    this.agreeOnEncryption(parameters);
    this.onRequest();

    this.setTimeLimit(DECISION_TIMEOUT_MS);
    const decision = await Promise.race([this.decide(parameters), this.disconnected.promise]);
    if (!decision) throw this.explainDisconnect();
    this.setTimeLimit(CLIENT_TIMEOUT_MS);
    if (decision.refusal) {
      publishRefusal(this.remoteAddress, decision.refusal);
      return control.send('reject', { privateData: decision.privateData });
    }
    void control.send('accept', {
      ...this.writeParameters(decision.privateData),
      port: this.listenerPort || undefined,
    });

    let nextOffer = control.receive('offer');
    for (let count = 0; count < MAX_OFFERS; count++) {
      const offer = await nextOffer;
      nextOffer = this.receiveLaterOffer();
      const signal = this.giveUpOn(nextOffer);
      await (offer.has('ports') ? this.answerRails(offer, parameters, signal) : this.answer(offer, parameters, signal));
      if (this.connected) return;
    }
    throw protocolError(`it made more than ${MAX_OFFERS} offers`);
  }

  private async admitRail(bondId: string): Promise<void> {
    const { control } = this;
    const rails = this.listener.bonds.get(bondId);
    if (!rails) throw new ShardwireError('ERR_UNREACHABLE', 'This is no rail of a connection that is open here.');
    const offer = await control.receive('offer');
    this.onRequest();
    const { device, plan } = rails.parameters;
    const index = offer.integer('rail', 0, plan.length - 1);
    const token = this.readToken(offer);
    const setup = this.railSetup(rails, index, token, this.giveUpOn(this.receiveLaterOffer()));
    const answer = await this.answerAs(device, setup, offer);
    await this.sendAnswer(device, answer);
    await this.testRail(rails, index, await answer.complete(), setup);
  }

  /** A link's secrets follow from its token, so two links with the same would share their nonces. */
  private readToken(offer: Frame): Buffer {
    const token = offer.bytes('token', TOKEN_BYTES);
    if (this.tokens.has(token.toString('hex'))) throw protocolError('it used one token twice');
    this.tokens.add(token.toString('hex'));
    return token;
  }

  /** Other devices do not wait for it: TLS reports a write a turn later, when the link's first bytes may have come. */
  private sendAnswer(device: Device, { fields }: Answer): Promise<void> | undefined {
    if (device.takesSocket) this.control.stopReading();
    const sent = this.control.send('answer', fields);
    return device.takesSocket ? sent : undefined;
  }

  /**
   * Another offer means that the client gave up on this one. A disconnect may overtake its Ready, so the test goes on.
   */
  private giveUpOn(nextOffer: Promise<Frame>): AbortSignal {
    const aborter = new AbortController();
    nextOffer.then(
      () => {
        const cause = new ShardwireError('ERR_UNREACHABLE', 'The client gave up on it.');
        aborter.abort(cause);
        this.pathTest?.abort(cause);
      },
      (cause: unknown) => aborter.abort(cause),
    );
    return aborter.signal;
  }

  private async receiveLaterOffer(): Promise<Frame> {
    const frame = await this.control.receive('offer', 'ping');
    if (frame.type === 'offer') return frame;
    await this.attaching?.catch(() => undefined);
    void this.control.send('pong');
    return this.control.receive('offer');
  }

  private async decide({
    privateData,
  }: TransportParameters): Promise<{ refusal?: ShardwireError; privateData: Buffer }> {
    const { listener, remoteAddress } = this;
    try {
      const decision: Decision = listener.decide
        ? await listener.decide({ remoteAddress, privateData, peerCertificate: this.session?.peerCertificate })
        : { accept: true };
      if (isObject(decision)) checkOptions<Decision>('decision', decision, ['accept', 'privateData']);
      if (typeof decision.accept !== 'boolean') throw invalidArgument('decision.accept', 'a boolean', decision.accept);
      const refusal = decision.accept
        ? undefined
        : new ShardwireError('ERR_REJECTED', 'The listener decided against it.');
      return { refusal, privateData: checkPrivateData(decision.privateData) };
    } catch (cause) {
      const refusal = new ShardwireError('ERR_REJECTED', `The listener's decide failed: ${messageOf(cause)}`, {
        cause,
      });
      return { refusal, privateData: Buffer.alloc(0) };
    }
  }

  private async answer(offer: Frame, parameters: TransportParameters, signal: AbortSignal): Promise<void> {
    const kind = offer.text('device');
    const token = this.readToken(offer);
    let device: Device;
    let setup: LinkSetup;
    let answer: Answer;
    try {
      [device, setup, answer] = await this.findAnswer(kind, offer, token, signal);
    } catch (error) {
      return this.refuse(kind, error);
    }
    await this.sendAnswer(device, answer);
    this.listSkipped(kind, parameters);
    try {
      await this.testLink(device, await answer.complete(), setup, parameters, this.onConnected);
    } catch (error) {
      this.failures.set(kind, `the path test failed: ${messageOf(error)}`);
    }
    this.pathTest = undefined;
  }

  private async answerRails(offer: Frame, parameters: TransportParameters, signal: AbortSignal): Promise<void> {
    const kind = offer.text('device');
    const token = this.readToken(offer);
    const { bonds } = this.listener;
    let rails: RailSet;
    try {
      const device = this.context.settings.devices.find((choice) => choice.device.kind === kind)?.device;
      if (!device) throw notUsed();
      const plan = await this.planRails(device, offer, Math.min(this.context.settings.rails, parameters.rails));
      rails = this.openRails(device, plan, token, parameters);
      void this.control.send('answer', writePlan(plan));
    } catch (error) {
      return this.refuse(kind, error);
    }
    const { id } = rails;
    if (!bonds.has(id)) {
      bonds.set(id, rails);
      rails.signal.addEventListener('abort', () => bonds.delete(id));
    }
    this.listSkipped(kind, parameters);
    const tested = this.testRails(rails, rails.link.attached, parameters, this.onConnected);
    // A bond without rails has no socket or heartbeat to detect that the client has gone.
    const giveUp = (): void => (rails.hasHadRail ? undefined : this.pathTest?.abort(signal.reason as Error));
    if (signal.aborted) giveUp();
    signal.addEventListener('abort', giveUp);
    await tested.catch(() => undefined);
    signal.removeEventListener('abort', giveUp);
    this.pathTest = undefined;
  }

  private async planRails(device: Device, offer: Frame, maxRails: number): Promise<ReturnType<typeof pairPorts>> {
    const localAddress = this.control.tcp.localAddress ?? '';
    const own = await listPorts(this.context.settings, device, localAddress);
    const plan = [];
    for (const rail of pairPorts(device, own, offer, localAddress)) {
      if (plan.length < maxRails && (!rail.between || (await this.listener.listenOn(rail.between.to)))) plan.push(rail);
    }
    if (plan.length < 2) throw new ShardwireError('ERR_UNSUPPORTED', 'no two pairs of ports lead to each other');
    return plan;
  }

  private refuse(kind: string, error: unknown): Promise<void> {
    const { code, message } = asShardwireError(error);
    this.failures.set(kind, message);
    return this.control.send('refusal', { code, reason: message });
  }

  private answerAs(device: Device, setup: LinkSetup, offer: Frame): Answer | Promise<Answer> {
    const acceptor = this.accepted.acceptors.get(device);
    if (!acceptor) throw notUsed();
    checkSpareDescriptors(setup.socket);
    this.context.shards.checkRoomFor(device);
    return acceptor.answer(setup, offer);
  }

  /** Answers with the first of this side's devices of that kind that works. */
  private async findAnswer(
    kind: string,
    offer: Frame,
    token: Buffer,
    signal: AbortSignal,
  ): Promise<[Device, LinkSetup, Answer]> {
    let failure: unknown = notUsed();
    for (const choice of this.context.settings.devices) {
      if (choice.device.kind !== kind) continue;
      try {
        const setup = this.setup(choice, token, signal);
        return [choice.device, setup, await this.answerAs(choice.device, setup, offer)];
      } catch (error) {
        failure = error;
      }
    }
    throw failure;
  }

  /** Records the devices that this side prefers to the one about to be tested. */
  private listSkipped(chosenKind: string, { deviceKinds }: TransportParameters): void {
    this.skipped.length = 0;
    for (const { label, device } of this.context.settings.devices) {
      const { kind } = device;
      if (kind === chosenKind) break;
      const rank = deviceKinds.indexOf(kind);
      let reason = this.failures.get(kind) ?? 'the peer could not use it';
      if (rank < 0) reason = NOT_LISTED_BY_PEER;
      else if (rank > deviceKinds.indexOf(chosenKind)) reason = `the peer prefers ${chosenKind}`;
      this.skipped.push({ device: label, reason });
    }
  }

  private setTimeLimit(timeoutMs: number): void {
    clearTimeout(this.timer);
    this.timer = setTimeout(
      () => this.abort(new ShardwireError('ERR_TIMEOUT', 'The handshake took too long.')),
      timeoutMs,
    );
  }
}

function notUsed(): ShardwireError {
  return new ShardwireError('ERR_UNSUPPORTED', 'it does not use this device');
}
