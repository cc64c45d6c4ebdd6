// Happy Eyeballs (RFC 8305). node:net's version abandons an address when it tries the next, so a distant host or a busy
// event loop makes it miss the only one that answers.
import dns from 'node:dns';
import { connect, isIP, isIPv6, type Socket } from 'node:net';
import { onAbort } from '../../shared/base/abort.js';
import { unlessAborted } from '../../shared/base/deadline.js';
import { clearTimeout, setTimeout, sleep } from '../../shared/base/timers.js';

/** The RFC's Connection Attempt Delay, and its minimum. */
const ATTEMPT_DELAY_MS = 250;
const MIN_ATTEMPT_DELAY_MS = 10;
const MAX_ADDRESSES = 64;
/** The errors for an address of a family that this host cannot use. */
const NO_ROUTE: readonly unknown[] = ['ENETUNREACH', 'EADDRNOTAVAIL', 'EAFNOSUPPORT'];

export interface Target {
  readonly host: string;
  readonly port: number;
  readonly localAddress?: string;
  /** IP addresses to try in place of `host`. Only one leads to it, so a refusal says more than any other failure. */
  readonly hosts?: readonly string[];
}

/**
 * Connects to whichever of the host's addresses answers first. Rejects with the signal's reason, or with a system
 * error. `timeoutMs` is when the signal will abort, so that every address can start in the first half of that time.
 */
export async function connectToAny(
  target: Target | { path: string },
  signal: AbortSignal,
  timeoutMs = Infinity,
): Promise<Socket> {
  if ('path' in target) {
    const attempt = (path: string, lost: AbortSignal): Promise<Socket> => connectTo({ path }, lost);
    return await raceAttempts([target.path], attempt, { signal, isInformative: () => true });
  }
  const hosts =
    target.hosts ?? (isIP(target.host) ? [target.host] : await unlessAborted(signal, addressesOf(target.host)));
  const delayMs = Math.max(Math.min(ATTEMPT_DELAY_MS, timeoutMs / 2 / hosts.length), MIN_ATTEMPT_DELAY_MS);
  const attempt = (host: string, lost: AbortSignal): Promise<Socket> => connectTo({ ...target, host }, lost);
  const isInformative = ({ code }: NodeJS.ErrnoException): boolean =>
    target.hosts ? code === 'ECONNREFUSED' : !NO_ROUTE.includes(code);
  return await raceAttempts(hosts, attempt, { signal, delayMs, isInformative });
}

interface RaceOptions {
  readonly signal: AbortSignal;
  readonly delayMs?: number;
  /** If all attempts fail, the race rejects with the first error that passes this, or else with the first error. */
  readonly isInformative: (error: NodeJS.ErrnoException) => boolean;
  /** An attempt whose error passes this is repeated after each delay, until every host has failed once. */
  readonly isTransient?: (error: NodeJS.ErrnoException) => boolean;
}

/**
 * Starts an attempt for each host in order, the next after a delay or as soon as one fails, and lets all run until one
 * succeeds. Every attempt but that one then has `lost` aborted, also if it has just succeeded too.
 */
export function raceAttempts<T>(
  hosts: readonly string[],
  attempt: (host: string, lost: AbortSignal) => Promise<T>,
  { signal, delayMs = ATTEMPT_DELAY_MS, isInformative, isTransient }: RaceOptions,
): Promise<T> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const started: AbortController[] = [];
    /** The latest of each host, by index. */
    const failures = new Map<number, Error>();
    let timer: NodeJS.Timeout | undefined;
    let isOver = false;

    const finish = (winner?: AbortController): void => {
      if (isOver) return;
      isOver = true;
      clearTimeout(timer);
      stopListening();
      for (const each of started) if (each !== winner) each.abort();
    };
    const fail = (error: Error): void => {
      finish();
      reject(error);
    };
    const run = (index: number, own: AbortController): void => {
      attempt(hosts[index], own.signal).then(
        (result) => {
          finish(own);
          resolve(result);
        },
        (error: unknown) => {
          if (!failures.has(index)) startNext();
          failures.set(index, error as Error);
          if (failures.size === hosts.length) {
            const errors = hosts.map((_, each) => failures.get(each) as Error);
            fail(errors.find(isInformative) ?? errors[0]);
          } else if (isTransient?.(error as Error)) {
            sleep(delayMs, undefined, { signal: own.signal }).then(
              () => run(index, own),
              () => undefined,
            );
          }
        },
      );
    };
    const startNext = (): void => {
      clearTimeout(timer);
      const index = started.length;
      if (isOver || index === hosts.length) return;
      started.push(new AbortController());
      if (index + 1 < hosts.length) timer = setTimeout(startNext, delayMs);
      run(index, started[index]);
    };
    const stopListening = onAbort(signal, () => fail(signal.reason as Error));
    startNext();
  });
}

/** In the order in which to try them. */
export async function addressesOf(name: string): Promise<string[]> {
  return interleave(await lookUp(name));
}

/** Calls `dns.lookup` as node:net does, so that hooks on it apply to these sockets too. */
export function lookUp(name: string): Promise<string[]> {
  return new Promise((resolve, reject) => {
    dns.lookup(name, { all: true, hints: dns.ADDRCONFIG }, (error, found) => {
      if (error || found.length === 0) reject(error ?? systemFailure('ENOTFOUND'));
      else resolve(found.map(({ address }) => address));
    });
  });
}

/** Alternates the address families, starting with the one that the resolver prefers. */
function interleave(addresses: readonly string[]): string[] {
  const distinct = [...new Set(addresses)];
  const preferred = distinct.filter((address) => isIPv6(address) === isIPv6(distinct[0]));
  const others = distinct.filter((address) => isIPv6(address) !== isIPv6(distinct[0]));
  return preferred
    .flatMap((address, index) => [address, ...others.slice(index, index + 1)])
    .concat(others.slice(preferred.length))
    .slice(0, MAX_ADDRESSES);
}

function connectTo(target: Target | { path: string }, lost: AbortSignal): Promise<Socket> {
  return new Promise((resolve, reject) => {
    const socket = connect(target, () => {
      // TCP self-connect: retrying a free local port may get that same port as the source port.
      if ('path' in target || socket.localPort !== target.port || socket.localAddress !== socket.remoteAddress)
        return resolve(socket);
      socket.resetAndDestroy();
      reject(systemFailure('ECONNREFUSED'));
    }).on('error', reject);
    onAbort(lost, () => {
      socket.destroy();
      reject(lost.reason as Error);
    });
  });
}

function systemFailure(code: string): Error {
  return Object.assign(new Error(code), { code });
}
