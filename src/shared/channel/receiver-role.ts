import { Deferred } from '../base/deferred.js';
import { ShardwireError, throwLater } from '../base/errors.js';
import { queueMicrotask } from '../base/timers.js';

/** Whoever has a stream's receiver role. */
export interface Consumer {
  /** Whether messages must outlive the call of `take`. If so, they are Buffers. */
  readonly keepsMessages: boolean;
  readonly take: (message: Uint8Array) => void;
  /** Called after the last message, perhaps more than once. */
  readonly finish?: (cause: ShardwireError | undefined) => void;
}

/** Where a stream's messages wait. */
export interface MessageSource {
  /** Delivers what waits, for as long as the consumer wants it. */
  catchUp(): void;
  /** For a source that other threads read too. False if one of them has the role. */
  hold?(holds: boolean): boolean;
}

/** Who receives a stream in this thread, and whether they want a message now. */
export class ReceiverRole {
  consumer: Consumer | undefined = undefined;
  /** There is a consumer, and it wants a message now. */
  flowing = false;
  private hungry = false;
  private paused = false;
  private stopped = false;
  private readonly ending = new Deferred<ShardwireError | undefined>();

  constructor(
    private readonly id: number,
    public source: MessageSource,
  ) {}

  get ended(): Promise<ShardwireError | undefined> {
    return this.ending.promise;
  }

  claim(consumer: Consumer, hungry: boolean): void {
    if (this.consumer || this.source.hold?.(true) === false) {
      throw new ShardwireError('ERR_BUSY', `Stream ${this.id} has a receiver already.`);
    }
    this.consumer = consumer;
    this.setHungry(hungry);
    this.catchUpSoon();
  }

  release(): void {
    this.consumer = undefined;
    this.setHungry(false);
    this.source.hold?.(false);
  }

  /** For a consumer that pulls. It calls `catchUp` after asking for more. */
  setHungry(hungry: boolean): void {
    this.hungry = hungry;
    this.flowing = hungry && !this.paused && !this.stopped;
  }

  setPaused(paused: boolean): void {
    this.paused = paused;
    this.setHungry(this.hungry);
    if (!paused) this.catchUpSoon();
  }

  catchUp(): void {
    this.source.catchUp();
  }

  /** No more messages are delivered. */
  stop(): void {
    this.stopped = true;
    this.flowing = false;
  }

  /** No more will arrive, though some may still wait. */
  cutShort(cause: ShardwireError): void {
    this.ending.resolve(cause);
  }

  /** The last message has been delivered. */
  finish(cause: ShardwireError | undefined): void {
    this.ending.resolve(cause);
    this.consumer?.finish?.(cause);
  }

  private catchUpSoon(): void {
    queueMicrotask(() => this.catchUp());
  }
}

let handlerDepth = 0;

export function isInsideHandler(): boolean {
  return handlerDepth > 0;
}

/** Brackets the calls of `hand`. Doing so for each would show in the cost of a message. */
export function countHandlers(change: 1 | -1): void {
  handlerDepth += change;
}

export function hand(take: Consumer['take'], message: Uint8Array): void {
  try {
    take(message);
  } catch (thrown) {
    throwLater(thrown);
  }
}
