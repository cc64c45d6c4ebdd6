import type { Duplex } from 'node:stream';
import type { Deadline } from '../base/deadline.js';
import type { ShardwireError } from '../base/errors.js';

/** The bytes of any view (Buffer, Float32Array, ...), a string as UTF-8, or several of them as one message. */
export type Data = ArrayBufferView | string | readonly (ArrayBufferView | string)[];

/** What any thread can do with a connection. */
export interface Channel {
  /**
   * Asks the peer's `onRequest` handler. Either side may ask, any number at once, and answers come in any order. `data` is
   * copied or written before this returns. The deadline travels with the request. It rejects with ERR_REMOTE if the
   * handler threw, and ERR_REJECTED if the peer is closing; the handler has then not seen it. Requests wait for a handler
   * to be set and for room under its `maxConcurrent`, up to `maxQueuedBytes`; past that, ERR_QUEUE_FULL.
   */
  request(method: string, data: Data, options?: Deadline): Promise<Buffer>;
  /**
   * Sets this thread's handler for the peer's requests. With handlers in several threads, each request goes to one of them.
   * A thrown error's `message` and `code` reach the caller (as `message` and `remoteCode`) only if it has `expose: true`.
   */
  onRequest(handler: RequestHandler, options?: RequestHandlerOptions): void;
  /** A stream that both sides know by number, 0 (the default) to 65,535. It exists once either side uses it. */
  stream(id?: number): Stream;
  /** A new stream, with an id above 65,535 that is never used again. At most 65,536 are open at once. */
  openStream(): Stream;
  /**
   * Called once for each stream that the peer made with `openStream`, also those made before this call. With handlers in
   * several threads, each stream goes to one of them, in turn.
   */
  onStream(handler: (stream: Stream) => void): void;
  /** Opens memory that the peer exposed, even while its event loop is blocked. */
  openRegion(key: Uint8Array, options?: Deadline): Promise<RemoteRegion>;
  /** Never rejects: undefined after a clean close, else the cause. */
  readonly closed: Promise<ShardwireError | undefined>;
}

/** Returns the answer, which is copied at once. Nothing stands for an empty one. */
// eslint-disable-next-line @typescript-eslint/no-invalid-void-type
export type RequestHandler = (request: IncomingRequest) => Data | void | Promise<Data | void>;

/** The options of `onRequest`. */
export interface RequestHandlerOptions {
  /** How many requests of this connection the handler has at once. Default 1,024. */
  maxConcurrent?: number;
  /** Gets what the handler throws, unless that has `expose: true` or is the abort of its signal. Default: prints it. */
  onError?: (error: unknown) => void;
}

/** A request, as its handler sees it. */
export interface IncomingRequest {
  /** The caller's name for what it asks: any text of up to 1,024 bytes. */
  readonly method: string;
  /** Yours to keep. It starts on an 8-byte boundary. */
  readonly data: Buffer;
  /** Aborted when the caller gives up, its deadline passes or the connection is lost; a later answer is dropped. Made on first use. */
  readonly signal: AbortSignal;
  /** What is left of the caller's deadline, to pass on to further calls. `Infinity` without one. */
  readonly timeoutMs: number;
}

/** The context in the tracing channels `shardwire:request` and `shardwire:handler`. Node adds `result` or `error`. */
export interface RequestTrace {
  /** As given to `request`. */
  method: string;
}

/** What `toDuplex` returns: a Duplex with what http.Agent, undici, ioredis and pg call on a socket. */
export interface StreamSocket extends Duplex {
  /** That of the connection. */
  readonly remoteAddress: string;
  /** Emits 'timeout' after that long without a byte in either direction. 0 turns it off. */
  setTimeout(ms: number, onTimeout?: () => void): this;
  /** Does nothing: the connection has heartbeats. */
  setKeepAlive(enable?: boolean, initialDelay?: number): this;
  /** Does nothing: no write is delayed. */
  setNoDelay(noDelay?: boolean): this;
  /** Does nothing: it is the connection that keeps the process alive. */
  ref(): this;
  /** Does nothing, like `ref`. */
  unref(): this;
}

/**
 * An ordered, flow-controlled, two-way sequence of messages within a connection. Messages arrive once, whole, and in
 * the order in which one thread sent them. No stream waits for another's reader. Every received message or view starts
 * on an 8-byte boundary, and what has arrived stays readable after the close.
 *
 * A stream has one receiver at a time (a handler, an iterator or a Duplex, in any thread); a second gets ERR_BUSY.
 * Until there is one, messages wait within the stream's credit: 8 MiB, unless the connection's own limit on
 * waiting data is reached first. Leaving a `for await` early frees the role and loses nothing. A stream ends cleanly
 * only if the peer's application finished it. Otherwise the iterator throws, after the whole messages that arrived. A
 * handler runs in the async context in which it was set. What a handler throws is an uncaught exception, as with any
 * Node callback, and leaves the engine sound.
 */
export interface Stream extends AsyncIterable<Buffer> {
  /** The same on both sides: up to 65,535 for a numbered stream, and above that for one from `openStream`. */
  readonly id: number;
  /**
   * Copies or writes `data` before it returns, so `data` is always yours again. False asks you to wait for `drain`;
   * the message is still sent. Past `maxQueuedBytes` the stream fails with ERR_QUEUE_FULL. When the stream has failed
   * or the peer has closed, it sends nothing, returns false, aborts `signal`, and `drain` rejects with the cause. It throws only for a
   * bad argument, ERR_TOO_LARGE, ERR_BUSY on a publisher's stream, or ERR_CLOSED after your own `end` or `close`.
   */
  send(data: Data): boolean;
  /**
   * As `send`, but waits for room and makes no extra copy: leave `data` alone until the promise settles.
   * A view from `onView` is copied if it has to wait, and then counts towards `maxQueuedBytes`.
   * If the deadline passes first, the peer gets nothing of this message and the stream goes on.
   */
  write(data: Data, options?: Deadline): Promise<void>;
  /** Resolves when the send queue is empty and the stream has room again. Rejects if the stream refuses sends. */
  drain(options?: Deadline): Promise<void>;
  /** Resolves when the peer's engine holds everything that this thread has sent so far. */
  flush(options?: Deadline): Promise<void>;
  /** What `send` and `write` have accepted and could not pass on yet, with 8 to 15 bytes of framing a message. */
  readonly queuedBytes: number;
  /**
   * Sets the receiver. You may keep each message; from 64 KiB up it has its own ArrayBuffer, which may be transferred.
   */
  onMessage(handler: (message: Buffer) => void): void;
  /** As `onMessage`, without a copy: the view is valid until the handler returns. An async handler is refused. */
  onView(handler: (view: Uint8Array) => void): void;
  /** Stops calling the handler. Messages wait within the stream's credit, and then the sender is held back. */
  pause(): void;
  /** Undoes `pause`, starting with the messages that waited. */
  resume(): void;
  /** No more messages from this side. Other threads that sent on the stream must have flushed. */
  end(): void;
  /** Abandons both directions; the peer's side fails with ERR_RESET. The connection goes on. */
  destroy(): void;
  /**
   * Never rejects: undefined once the last message of a stream that the peer finished has been delivered, else why the
   * stream was cut short. A receiver gets the whole messages that arrived before that.
   */
  readonly ended: Promise<ShardwireError | undefined>;
  /** Aborted, with the error as its reason, when the stream is reset or cut short: also after the peer's `end`. Made on first use. */
  readonly signal: AbortSignal;
  /** The stream as bytes, in place of a half-open socket: for `pipeline`, node:http and the like. It owns the stream, not the connection. */
  toDuplex(): StreamSocket;
}

/**
 * One-sided operations: the peer's application code does not run for them. Operations not awaited are unordered.
 * `put` and `get` may tear, but for one aligned 8-byte word. Their buffer is borrowed until the promise settles.
 * A bad key, range or access rejects with ERR_ACCESS and leaves the connection usable.
 */
export interface RemoteRegion extends Disposable {
  /** The size of the peer's region. */
  readonly byteLength: number;
  /** Writes `data` at `offset`. Resolves when the bytes are visible at the peer. */
  put(offset: number, data: ArrayBufferView, options?: Deadline): Promise<void>;
  /** Fills `into` with the region's bytes from `offset` on. */
  get(offset: number, into: ArrayBufferView, options?: Deadline): Promise<void>;
  /**
   * Adds `value` to an aligned, little-endian, unsigned 64-bit word, and resolves to its earlier value. It is atomic
   * against every other peer and against the owner's own `Atomics`.
   */
  fetchAdd(offset: number, value: bigint, options?: Deadline): Promise<bigint>;
  /**
   * Stores `value` if the word equals `expected`, and resolves to its earlier value. Aligned and atomic like
   * `fetchAdd`.
   */
  compareSwap(offset: number, expected: bigint, value: bigint, options?: Deadline): Promise<bigint>;
}

/** Counts of the application's messages. */
export interface Traffic {
  /** Messages sent, on all streams. */
  messagesSent: number;
  /** Messages received, on all streams. */
  messagesReceived: number;
  /** Payload bytes sent, without framing. */
  bytesSent: number;
  /** Payload bytes received, without framing. */
  bytesReceived: number;
}
