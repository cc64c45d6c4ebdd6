import { constants } from 'node:os';
import util from 'node:util';
import { ShardwireError } from '../base/errors.js';
import { type AeadArguments, portable } from './portable.js';
import { loadMainAddon } from './system.js';

/** A descriptor, count or id if it is not negative, else -errno. */
type Result = number;
export const WOULD_BLOCK: Result = -constants.errno.EAGAIN;

/** A `sockaddr_in6`, or a `sockaddr_in` and zeros. */
export const ADDRESS_BYTES = 28;

export function portOf(address: Uint8Array): number {
  return (address[2] << 8) | address[3];
}

/** What `poll` reports of a descriptor. A hang-up comes with both other flags. */
export const enum PollFlag {
  Readable = 1,
  Writable = 2,
  HungUp = 4,
}

interface PathMetrics {
  readonly roundTripUs: number;
  readonly windowBytes: number;
}

export const enum SctpEvent {
  Data,
  Up,
  Down,
}

/**
 * Called when a watched descriptor is `readable` (else that is -1) or after a kick, and again for as long as it
 * returns true. When `hurried`, libuv has other work waiting.
 */
export type Turn = (readable: number, hurried: boolean) => boolean;

/** Runs a `Turn` from libuv, so that promises settle between its calls. */
export interface Loop {
  watch(fd: number): Result;
  unwatch(fd: number): void;
  kick(): void;
  keepAlive(alive: boolean): void;
  close(): void;
}

/** Buffers that any thread finds by an owner and an index. The heap lives until every thread's object has been collected. */
export interface SharedHeap {
  readonly id: number;
  /** A buffer that does not exist is made, with its first 256 bytes zero, unless `byteLength` is 0 or memory is short. */
  open(owner: number, index: number, byteLength: number): ArrayBuffer | undefined;
  /** Frees the owner's buffers from index `first` to before `end`. Their views stay valid. */
  free(owner: number, first: number, end: number): void;
}

/**
 * AES-128-GCM. At `keyAt` lie a key and an IV, and at `at` a header, `length` bytes of ciphertext and a tag. The plaintext
 * lies in the ciphertext's place, or apart from the record.
 */
type Aead = (...args: AeadArguments) => boolean;

/** Descriptors and mappings serve every thread. Only the thread that made one may free it, and its exit does. */
interface Addon {
  Loop: new (turn: Turn) => Loop;
  /** Finds a heap by its id. If there is none, as for 0, it makes one with a new id. */
  SharedHeap: new (id: number) => SharedHeap;
  /** The same in every thread. Wraps around as a 32-bit integer. */
  nowUs(): number;
  yieldCore(): void;
  /** Asks the kernel for `fenceAllThreads`. The first call in a process blocks for some milliseconds. */
  enableFencing(): void;
  /** Never goes back from true to false. */
  canFenceAllThreads(): boolean;
  /** Has every thread of the process pass a memory fence before it returns, if it can. */
  readonly fenceAllThreads: () => void;
  /** Adds 1 to a word if its `mask` bits are `expected` and its `unless` bits clear. The thread's exit takes it back. */
  takeShare(words: Int32Array, index: number, mask: number, expected: number, unless: number): boolean;
  /** False if the masked bits have changed meanwhile, and the word was left alone. */
  returnShare(words: Int32Array, index: number, mask: number, expected: number): boolean;

  /** Gives this thread a number below 2^21, and 64 shared words. The doorbell must stay open until the thread exits. */
  registerThread(doorbell: number): number;
  hasThread(thread: number): boolean;
  /** For a thread that has exited, words that nobody reads. */
  viewThread(thread: number): ArrayBuffer;
  wakeThread(thread: number): void;
  /** Also sets each one's first word to 1. A registered thread's exit does the same. */
  wakeAllThreads(): void;

  close(fd: number): void;
  duplicate(fd: number): Result;
  descriptorLimit(): number;
  createDoorbell(): Result;
  ringDoorbell(fd: number): void;
  clearDoorbell(fd: number): void;
  /** A timerfd. */
  createTimer(): Result;
  /** Replaces the time set before. */
  setTimer(fd: number, inUs: number): Result;
  createPoller(): Result;
  /** Edge-triggered. */
  addToPoller(poller: number, fd: number, token: number, alsoWritable: boolean): Result;
  removeFromPoller(poller: number, fd: number): void;
  /** `gate` is a poller that `fd` has been added to. It is then readable while it is open and `fd` is readable. */
  setGate(gate: number, fd: number, isOpen: boolean): Result;
  /** Never waits. Fills `events` with pairs of a token and its flags, and returns how many. */
  poll(poller: number, events: Int32Array): Result;

  /** `spans` holds pairs of an offset into `bytes` and a length. */
  send(fd: number, bytes: Uint8Array, spans: Int32Array, spanCount: number): Result;
  receive(fd: number, bytes: Uint8Array, offset: number, length: number): Result;
  /** A TCP socket with SO_REUSEPORT, for node:net to listen on and to close. `host` is an IP address. */
  bindReusing(host: string, port: number): Result;
  shutdown(fd: number, bothWays: boolean): Result;
  /** Has the kernel probe an idle TCP socket this often. */
  keepAlive(fd: number, seconds: number): void;
  setLowWater(fd: number, byteCount: number): Result;
  tcpMetrics(fd: number): PathMetrics | undefined;
  /** Has a TCP socket fail once the peer's kernel has not answered for that long. */
  limitUnacknowledged(fd: number, milliseconds: number): void;
  /** Has a TCP socket count as full while that much has yet to leave. Bytes in flight do not count. 0 lifts it. */
  limitUnsent(fd: number, byteCount: number): void;
  /** Local sockets have abstract names, which belong to a network namespace and leave no file. */
  listenLocal(name: string): Result;
  connectLocal(name: string): Result;
  acceptLocal(fd: number): Result;
  /** For node:net to accept on and to close. `connectLocal` also takes such a path, which is absolute. */
  listenAtPath(path: string): Result;
  /** As this user namespace sees the peer of a local socket. */
  peerUid(fd: number): Result;
  sendDescriptor(socket: number, fd: number, note: Uint8Array): Result;
  receiveDescriptor(socket: number, note: Uint8Array): Result;

  /** A UDP socket. In this call and the next two, `like` is a TCP socket whose family and addresses it takes. */
  createDatagrams(like: number): Result;
  /** To `port`, which this user's other sockets may then `share`, or else to any. 0 stands for `like`'s own. */
  bindLike(fd: number, like: number, share: boolean, port: number): Result;
  /** A `port` of 0 stands for that of `like`'s peer. */
  connectLike(fd: number, like: number, port: number): Result;
  /** As the kernel counts: with its own overhead. */
  receiveBufferBytes(fd: number): Result;
  /** What the route of a connected socket takes, as far as the kernel knows. */
  maxDatagram(fd: number): Result;
  /** Returns the datagram's whole length, even if that has not fitted. An address takes ADDRESS_BYTES. */
  receiveFrom(fd: number, bytes: Uint8Array, sendersAddress: Uint8Array): Result;
  /** Also from a socket that is connected to another address. */
  sendTo(fd: number, bytes: Uint8Array, address: Uint8Array): Result;
  connectTo(fd: number, address: Uint8Array): Result;
  peerAddress(fd: number, address: Uint8Array): Result;
  /**
   * A train is the datagrams of one GSO send. `trains` holds triples of an offset, a length and a segment size. Returns
   * how many were sent.
   */
  sendTrains(fd: number, bytes: Uint8Array, trains: Int32Array, first: number, count: number): Result;
  /**
   * Reads one GRO train into each slot of `bytes`. Fills `sizes` with each one's length and segment size, and returns
   * how many.
   */
  receiveTrains(fd: number, bytes: Uint8Array, sizes: Int32Array, slotBytes: number, max: number): Result;

  /** A one-to-many socket, for `bindLike` and `connectLike`. */
  createSctp(like: number, streams: number): Result;
  listenSctp(fd: number): Result;
  sctpMetrics(fd: number): PathMetrics | undefined;
  /** The longest that the kernel waits before it sends a lost packet again, which it then keeps doing. */
  limitSctpBackOff(fd: number, ms: number): void;
  /** Moves an association to a socket of its own. */
  peelOff(fd: number, association: number): Result;
  /** One message, of `head` and a range of `bytes`. */
  sendSctp(fd: number, stream: number, head: Uint8Array, bytes: Uint8Array, offset: number, length: number): Result;
  /** Fills `about` with an `SctpEvent` and its association. Only data has a length. */
  receiveSctp(fd: number, bytes: Uint8Array, offset: number, length: number, about: Int32Array): Result;
  endAssociation(fd: number, association: number, aborts: boolean): Result;

  encrypt: Aead;
  /** False if the tag is wrong. The plaintext is then zeros. */
  decrypt: Aead;

  /** An anonymous file whose size is sealed. */
  createSharedFile(byteLength: number): Result;
  map(fd: number, offset: number, byteLength: number): Result;
  /** Part of a mapping. After `unmap` it reads as zeros, unless the kernel had no room for those. */
  view(mapping: number, offset: number, byteLength: number): ArrayBuffer;
  unmap(mapping: number): void;
  /** Frees the memory of another thread's mapping, which that thread still unmaps. */
  retire(mapping: number): void;
  /** Leaves the mapping, as it is, to the views that there are. */
  disown(mapping: number): void;
  /** The same memory as an ordinary ArrayBuffer, which V8 copies faster than a shared one. */
  alias(bytes: Uint8Array, offset: number, length: number): ArrayBuffer;
  /** Gives whole pages back to the system. They read as zeros afterwards. */
  discard(bytes: Uint8Array, ofSharedFile: boolean): void;
  preferHugePages(bytes: Uint8Array): void;
  /** In bytes, or Infinity. */
  addressSpaceLimit(): number;
  addressOf(bytes: Uint8Array): number;
  /** Reads the memory of the process at the other end of a local socket. */
  readPeer(socket: number, target: Uint8Array, at: number, address: number, length: number): Result;
  copy(target: Uint8Array, targetOffset: number, source: Uint8Array, sourceOffset: number, length: number): void;
  /** Adds `source` to the start of `target`, as floats of 4 or 8 bytes. */
  addFloats(target: Uint8Array, source: Uint8Array, width: number): void;
  /** Copies `length` bytes in pieces, which lie a stride apart on each side. */
  copyPieces(
    target: Uint8Array,
    targetOffset: number,
    targetStride: number,
    source: Uint8Array,
    sourceOffset: number,
    sourceStride: number,
    pieceBytes: number,
    length: number,
  ): void;
}

const loaded = loadMainAddon();

/** Why this process runs without the addon, if it does. */
export const missingAddon = typeof loaded === 'string' ? loaded : undefined;
export const hasAddon = missingAddon === undefined;

/** Without it, any call that has no portable form throws. */
export const addon = (
  hasAddon
    ? loaded
    : new Proxy(portable satisfies Partial<Addon>, {
        get(calls, name): unknown {
          if (name in calls) return Reflect.get(calls, name);
          throw needsAddon('This call');
        },
      })
) as Addon;

export function needsAddon(what: string): ShardwireError {
  return new ShardwireError('ERR_UNSUPPORTED', `${what} needs shardwire's addon, which is missing: ${missingAddon}.`);
}

/** `what` begins the sentence "... needs the addon". */
export function requireAddon(what: string): void {
  if (!hasAddon) throw needsAddon(what);
}

const SHORTAGES: Record<string, string | undefined> = {
  EMFILE: ' Raise the limit with "ulimit -n".',
  ENFILE: ' Raise the sysctl fs.file-max.',
  ENOMEM: '',
  ENOBUFS: '',
  ENOSPC: '',
};

/** ERR_NO_RESOURCES if the system error `name` tells of a shortage, else `code`. */
export function systemError(code: string, what: string, name: string, cause?: unknown): ShardwireError {
  const advice = SHORTAGES[name];
  const message = `Cannot ${what}: ${describeErrno(name)}.${advice ?? ''}`;
  return new ShardwireError(advice === undefined ? code : 'ERR_NO_RESOURCES', message, cause ? { cause } : {});
}

/** Deno has no list. */
function systemErrors(): Map<number, [name: string, meaning: string]> {
  return (util as Partial<typeof util>).getSystemErrorMap?.() ?? new Map<number, never>();
}

export function describeErrno(name: string): string {
  const meaning = [...systemErrors().values()].find(([known]) => known === name)?.[1];
  return meaning ? `${meaning} (${name})` : name;
}

export function errorName(result: Result): string {
  return systemErrors().get(result)?.[0] ?? `errno ${-result}`;
}

/** `what` completes the sentence "Cannot ...". */
export function checked(result: Result, what: string): number {
  if (result < 0) throw systemError('ERR_UNSUPPORTED', what, errorName(result));
  return result;
}
