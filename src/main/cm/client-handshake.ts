import type { Socket } from 'node:net';
import { type Deadline, watchDeadline } from '../../shared/base/deadline.js';
import { asShardwireError, messageOf, ShardwireError } from '../../shared/base/errors.js';
import type { Device, Endpoint, LinkSetup } from '../../shared/devices/device.js';
import { systemError } from '../../shared/native/addon.js';
import type { FieldValues, Frame } from '../../shared/wire/handshake.js';
import { formatAddress, formatPath } from './address.js';
import type { HandshakeContext } from './transport-parameters.js';
import { readReason } from './control-channel.js';
import { Handshake } from './handshake.js';
import { connectToAny, type Target } from './happy-eyeballs.js';

/** The client side of a handshake: the TCP connect, its deadline, and the offer/answer exchange for a link. */
export abstract class ClientHandshake extends Handshake {
  protected readonly address: string;
  protected readonly aborter = new AbortController();
  protected waitingFor = 'a connection to';
  /** Some attempt failed for lack of resources, on either side. */
  protected shortage = false;
  /** Of the latest attempt that failed. */
  protected failure: { readonly code: string; readonly isPeers: boolean } | undefined = undefined;

  constructor(
    context: HandshakeContext,
    protected readonly target: Target | { path: string },
  ) {
    super(context, true);
    this.address = 'path' in target ? formatPath(target.path) : formatAddress(target.host, target.port);
  }

  override abort(cause: Error): void {
    this.aborter.abort(cause);
    super.abort(cause);
  }

  /** Connects and runs `exchange`. Settles as that does, once the handshake has released everything. */
  protected async connectAndRun<T>(deadline: Deadline, exchange: () => Promise<T>): Promise<T> {
    const stopWatching = watchDeadline(
      deadline,
      () => `${this.waitingFor} ${this.address}`,
      (error) => this.abort(error),
    );
    let socket: Socket | undefined;
    try {
      socket = await connectToAny(this.target, this.aborter.signal, deadline.timeoutMs).catch((error: unknown) => {
        throw this.abortCause ?? this.explainDisconnect(error as Error);
      });
      if (this.abortCause) throw this.abortCause;
      this.begin(socket, 'path' in this.target ? this.target.path : undefined);
      this.waitingFor = 'an answer from';
      return await exchange();
    } finally {
      stopWatching();
      this.hangUp(socket);
    }
  }

  protected explainDisconnect(error: NodeJS.ErrnoException | undefined): Error {
    const what = `connect to ${this.address}`;
    const isForbidden = error?.code === 'EACCES' && 'path' in this.target;
    if (error)
      return systemError(isForbidden ? 'ERR_ACCESS' : 'ERR_UNREACHABLE', what, error.code ?? error.message, error);
    return new ShardwireError('ERR_UNREACHABLE', `Cannot ${what}: it hung up during the handshake.`);
  }

  /** Returns the endpoint, or why there is none. */
  protected async negotiate(device: Device, setup: LinkSetup, more?: FieldValues): Promise<Endpoint | string> {
    const offer = await this.attempt(() => device.offer(setup));
    if (typeof offer === 'string') return offer;
    try {
      const answer = await this.propose({ ...offer.fields, ...more, device: device.kind, token: setup.token });
      if (typeof answer === 'string') return answer;
      // The offer holds the descriptor's number, which may be reused once node:net has closed it.
      this.control.checkOpen();
      const complete = async (): Promise<Endpoint> => offer.complete(answer, () => this.ping());
      return await (device.takesSocket ? complete() : this.attempt(complete));
    } finally {
      await offer.close();
    }
  }

  /** Returns the answer, or why the offer was refused. */
  protected async propose(offer: FieldValues): Promise<Frame | string> {
    void this.control.send('offer', offer);
    const answer = await this.control.receive('answer', 'refusal');
    if (answer.type === 'answer') return answer;
    this.noteFailure(answer.text('code'), true);
    return `the peer says: ${readReason(answer)}`;
  }

  protected async attempt<T>(step: () => T | Promise<T>): Promise<T | string> {
    try {
      return await step();
    } catch (error) {
      return this.reasonFrom(error);
    }
  }

  protected reasonFrom(error: unknown): string {
    this.noteFailure(asShardwireError(error).code, false);
    return messageOf(error);
  }

  private noteFailure(code: string, isPeers: boolean): void {
    this.failure = { code, isPeers };
    this.shortage ||= code === 'ERR_NO_RESOURCES';
  }

  private async ping(): Promise<void> {
    void this.control.send('ping');
    await this.control.receive('pong');
  }
}
