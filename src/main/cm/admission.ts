import type { Socket } from 'node:net';
import { Deferred } from '../../shared/base/deferred.js';
import { asShardwireError, messageOf, protocolError, ShardwireError, throwLater } from '../../shared/base/errors.js';
import type { Answer, Device, Reception } from '../../shared/devices/device.js';
import type { Frame } from '../../shared/wire/handshake.js';
import type { Connection, ListenOptions } from '../api.js';
import { checkPrivateData, type Manager, readTerms, type Terms, writeTerms } from './agreement.js';
import { greetConnector } from './greeting.js';
import { Handshake, NOT_LISTED_BY_PEER } from './handshake.js';
import { TOKEN_BYTES } from './path-test.js';

/** For the client to get as far as its request, and again for all that follows the decision. */
const CLIENT_TIMEOUT_MS = 10_000;
const DECISION_TIMEOUT_MS = 120_000;
const MOST_OFFERS = 32;

export interface Host {
  readonly receptions: ReadonlyMap<Device, Reception>;
  readonly decide: ListenOptions['decide'];
  readonly onConnection: (connection: Connection) => void;
}

/** The listening side of a handshake. Whatever goes wrong in it costs its socket and nothing else. */
export class Admission extends Handshake {
  /** Resolves when the handshake holds nothing any more. */
  readonly finished: Promise<void>;
  private readonly hungUp = new Deferred<undefined>();
  private timer: NodeJS.Timeout | undefined = undefined;
  private connected = false;
  /** Why each kind that was offered could not serve. */
  private readonly failures = new Map<string, string>();

  constructor(
    manager: Manager,
    socket: Socket,
    private readonly host: Host,
    private readonly onRequest: () => void,
  ) {
    super(manager, socket, false);
    this.remoteAddress = socket.remoteAddress ?? '';
    socket.once('close', () => this.hungUp.resolve(undefined));
    this.finished = this.run()
      .catch((error: unknown) => this.conversation.sendError(error))
      .finally(() => {
        clearTimeout(this.timer);
        socket.destroy();
      });
  }

  /** The client may take itself for connected already. */
  get isTestingPath(): boolean {
    return this.pathTest !== undefined;
  }

  protected explainHangUp(): Error {
    return new ShardwireError('ERR_PEER_LOST', 'The client hung up during the handshake.');
  }

  protected onConnected(connection: Connection): void {
    this.connected = true;
    try {
      this.host.onConnection(connection);
    } catch (thrown) {
      throwLater(thrown);
    }
  }

  private async run(): Promise<void> {
    const { conversation } = this;
    const { settings } = this.manager;
    this.allow(CLIENT_TIMEOUT_MS);
    await greetConnector(conversation, settings.secret);
    const terms = readTerms(await conversation.receive('request'));
    this.onRequest();

    this.allow(DECISION_TIMEOUT_MS);
    const decision = await Promise.race([this.decide(terms), this.hungUp.promise]);
    if (!decision) return;
    this.allow(CLIENT_TIMEOUT_MS);
    if (!decision.accept) return conversation.send('reject', { privateData: decision.privateData });
    void conversation.send('accept', writeTerms(settings, decision.privateData));

    let nextOffer = conversation.receive('offer');
    for (let count = 0; count < MOST_OFFERS; count++) {
      const offer = await nextOffer;
      const aborter = new AbortController();
      nextOffer = this.receiveLaterOffer();
      // Another offer means that the client has given up on this one. A hang-up may overtake its Ready.
      nextOffer.then(
        () => {
          const cause = new ShardwireError('ERR_UNREACHABLE', 'The client gave up on it.');
          aborter.abort(cause);
          this.pathTest?.abort(cause);
        },
        (cause: unknown) => aborter.abort(cause),
      );
      await this.answer(offer, terms, aborter.signal);
      if (this.connected) return;
    }
    throw protocolError(`it made more than ${MOST_OFFERS} offers`);
  }

  private async receiveLaterOffer(): Promise<Frame> {
    const frame = await this.conversation.receive('offer', 'ping');
    if (frame.type === 'offer') return frame;
    await this.attaching?.catch(() => undefined);
    void this.conversation.send('pong');
    return this.conversation.receive('offer');
  }

  private async decide({ privateData }: Terms): Promise<{ accept: boolean; privateData: Buffer }> {
    const { host, remoteAddress } = this;
    try {
      const decision = host.decide ? await host.decide({ remoteAddress, privateData }) : { accept: true };
      return { accept: (decision.accept as unknown) === true, privateData: checkPrivateData(decision.privateData) };
    } catch {
      return { accept: false, privateData: Buffer.alloc(0) };
    }
  }

  private async answer(offer: Frame, terms: Terms, signal: AbortSignal): Promise<void> {
    const kind = offer.text('device');
    const token = offer.bytes('token', TOKEN_BYTES);
    let device: Device;
    let answer: Answer;
    try {
      [device, answer] = await this.findAnswer(kind, offer, token, signal);
    } catch (error) {
      const { code, message } = asShardwireError(error);
      this.failures.set(kind, message);
      return this.conversation.send('refusal', { code, reason: message });
    }
    await this.conversation.send('answer', answer.fields);
    this.listSkipped(kind, terms);
    try {
      await this.startPathTest(device, await answer.complete(), token, terms).result;
    } catch (error) {
      this.failures.set(kind, `the path test failed: ${messageOf(error)}`);
    }
    this.pathTest = undefined;
  }

  /** From the first of this side's devices of that kind that can serve. */
  private async findAnswer(kind: string, offer: Frame, token: Buffer, signal: AbortSignal): Promise<[Device, Answer]> {
    let failure: unknown = new ShardwireError('ERR_UNSUPPORTED', 'it does not use this device');
    for (const choice of this.manager.settings.devices) {
      const reception = this.host.receptions.get(choice.device);
      if (!reception || choice.device.kind !== kind) continue;
      try {
        return [choice.device, await reception.answer(this.meeting(choice, token, signal), offer)];
      } catch (error) {
        failure = error;
      }
    }
    throw failure;
  }

  /** The devices that this side prefers to the one about to be tested. */
  private listSkipped(chosenKind: string, { deviceKinds }: Terms): void {
    this.skipped.length = 0;
    for (const { label, device } of this.manager.settings.devices) {
      const { kind } = device;
      if (kind === chosenKind) break;
      const rank = deviceKinds.indexOf(kind);
      let reason = this.failures.get(kind) ?? 'the peer could not use it';
      if (rank < 0) reason = NOT_LISTED_BY_PEER;
      else if (rank > deviceKinds.indexOf(chosenKind)) reason = `the peer prefers ${chosenKind}`;
      this.skipped.push({ device: label, reason });
    }
  }

  private allow(timeoutMs: number): void {
    clearTimeout(this.timer);
    this.timer = setTimeout(
      () => this.abort(new ShardwireError('ERR_TIMEOUT', 'The handshake took too long.')),
      timeoutMs,
    );
  }
}
