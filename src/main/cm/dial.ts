import { randomBytes } from 'node:crypto';
import { Socket } from 'node:net';
import { checkDeadline, watchDeadline, withDefaultTimeout } from '../../shared/base/deadline.js';
import { messageOf, ShardwireError } from '../../shared/base/errors.js';
import type { Device, Endpoint } from '../../shared/devices/device.js';
import { systemError } from '../../shared/native/addon.js';
import type { Connection, ConnectOptions } from '../api.js';
import type { DeviceChoice } from '../settings.js';
import { parseAddress } from './address.js';
import { checkPrivateData, type Manager, readPrivateData, readTerms, type Terms, writeTerms } from './agreement.js';
import { readReason } from './conversation.js';
import { greetListener } from './greeting.js';
import { Handshake, NOT_LISTED_BY_PEER } from './handshake.js';
import { TOKEN_BYTES } from './path-test.js';

const CONNECT_TIMEOUT_MS = 10_000;

/** The connecting side of a handshake. Its order of preference decides the device. */
export class Dial extends Handshake {
  /** Rejects as soon as the deadline passes. */
  readonly connection: Promise<Connection>;
  /** Resolves when the handshake holds nothing any more. */
  readonly finished: Promise<void>;
  private resolve!: (connection: Connection) => void;
  private reject!: (cause: unknown) => void;
  private readonly aborter = new AbortController();
  private waitingFor = 'a TCP connection to';
  private shortage = false;

  constructor(
    manager: Manager,
    private readonly address: string,
    options: ConnectOptions | undefined,
  ) {
    const target = parseAddress(address);
    checkDeadline(options);
    const privateData = checkPrivateData(options?.privateData);
    super(manager, new Socket(), true);
    this.connection = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
    const { socket } = this.conversation;
    socket.connect({ ...target, autoSelectFamily: true }, () => {
      this.remoteAddress = socket.remoteAddress ?? '';
      this.waitingFor = 'an answer from';
    });
    const stopWatching = watchDeadline(
      withDefaultTimeout(options, CONNECT_TIMEOUT_MS),
      () => `${this.waitingFor} ${address}`,
      (error) => this.abort(error),
    );
    this.finished = this.run(privateData)
      .catch((error: unknown) => this.reject(error))
      .finally(() => {
        stopWatching();
        socket.destroy();
      });
  }

  override abort(cause: Error): void {
    this.reject(cause);
    this.aborter.abort(cause);
    super.abort(cause);
  }

  protected explainHangUp(error: NodeJS.ErrnoException | undefined): Error {
    const what = `connect to ${this.address}`;
    if (error) return systemError('ERR_UNREACHABLE', what, error.code ?? error.message, error);
    return new ShardwireError('ERR_UNREACHABLE', `Cannot ${what}: it hung up during the handshake.`);
  }

  protected onConnected(connection: Connection): void {
    this.resolve(connection);
  }

  private async run(privateData: Buffer): Promise<void> {
    const { conversation } = this;
    const { settings } = this.manager;
    await greetListener(conversation, settings.secret);

    this.waitingFor = 'a decision from';
    void conversation.send('request', writeTerms(settings, privateData));
    const reply = await conversation.receive('accept', 'reject');
    if (reply.type === 'reject') {
      throw new ShardwireError('ERR_REJECTED', `${this.address} rejected the connection.`, {
        privateData: readPrivateData(reply),
      });
    }

    const terms = readTerms(reply);
    for (const choice of settings.devices) {
      this.waitingFor = `a ${choice.label} link to`;
      const reason = await this.tryDevice(choice, terms);
      if (reason === undefined) return;
      this.skipped.push({ device: choice.label, reason });
    }
    const reasons = this.skipped.map(({ device, reason }) => `${device}: ${reason}`).join('; ');
    throw new ShardwireError(
      this.shortage ? 'ERR_NO_RESOURCES' : 'ERR_UNREACHABLE',
      `No device reaches ${this.address} (${reasons}).`,
    );
  }

  /** Returns why the device cannot serve, or undefined once the connection is made. */
  private async tryDevice(choice: DeviceChoice, terms: Terms): Promise<string | undefined> {
    const { device } = choice;
    if (!terms.deviceKinds.includes(device.kind)) return NOT_LISTED_BY_PEER;
    const token = randomBytes(TOKEN_BYTES);
    const endpoint = await this.negotiate(choice, device, token);
    if (typeof endpoint === 'string') return endpoint;
    try {
      await this.startPathTest(device, endpoint, token, terms).result;
      return undefined;
    } catch (error) {
      const isEngineFault = !(error instanceof ShardwireError) || error.code === 'ERR_INTERNAL';
      if (this.abortion || device.takesSocket || isEngineFault) throw error;
      return `the path test failed: ${this.reasonFrom(error)}`;
    }
  }

  /** Returns the endpoint, or why there is none. */
  private async negotiate(choice: DeviceChoice, device: Device, token: Buffer): Promise<Endpoint | string> {
    const meeting = this.meeting(choice, token, this.aborter.signal);
    const offer = await this.attempt(() => device.offer(meeting));
    if (typeof offer === 'string') return offer;
    try {
      void this.conversation.send('offer', { ...offer.fields, device: device.kind, token });
      const answer = await this.conversation.receive('answer', 'refusal');
      if (answer.type === 'refusal') {
        this.shortage ||= answer.text('code') === 'ERR_NO_RESOURCES';
        return `the peer says: ${readReason(answer)}`;
      }
      // The offer remembers the descriptor's number, which is anyone's once node:net has closed it.
      this.conversation.checkOpen();
      const complete = async (): Promise<Endpoint> => offer.complete(answer, () => this.ping());
      return await (device.takesSocket ? complete() : this.attempt(complete));
    } finally {
      await offer.close();
    }
  }

  private async ping(): Promise<void> {
    void this.conversation.send('ping');
    await this.conversation.receive('pong');
  }

  private async attempt<T>(step: () => T | Promise<T>): Promise<T | string> {
    try {
      return await step();
    } catch (error) {
      return this.reasonFrom(error);
    }
  }

  private reasonFrom(error: unknown): string {
    this.shortage ||= error instanceof ShardwireError && error.code === 'ERR_NO_RESOURCES';
    return messageOf(error);
  }
}
