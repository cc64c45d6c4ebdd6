import { isAbortSignal, onAbort } from './abort.js';
import { checkOptions } from './checks.js';
import { invalidArgument, ShardwireError } from './errors.js';
import { clearTimeout, setTimeout } from './timers.js';

/** Limits how long a call waits. A timeout rejects with ERR_TIMEOUT, an abort with Node's AbortError. */
export interface Deadline {
  /** Milliseconds from the call. `Infinity` means no limit. Default: none, unless the call documents one. */
  timeoutMs?: number;
  /** Ends the wait when it aborts. Its reason becomes the error's `cause`. */
  signal?: AbortSignal;
}

export const DEADLINE_KEYS: readonly (keyof Deadline)[] = ['timeoutMs', 'signal'];

/** About 25 days. `setTimeout` fires at once for more, so a longer deadline counts as none. */
export const MAX_TIMER_MS = 2 ** 31 - 1;

/** Has the shape of Node's own, which is not exported. */
class AbortError extends Error {
  override readonly name = 'AbortError';
  readonly code = 'ABORT_ERR';

  constructor(signal: AbortSignal | undefined) {
    super('The operation was aborted', { cause: signal?.reason });
  }
}

/** Throws for a malformed deadline, and for one that was aborted already. `known` lists all keys that the call takes. */
export function checkDeadline<T extends Deadline>(
  deadline: T | undefined,
  known: readonly (keyof T & string)[] = DEADLINE_KEYS,
): void {
  if (deadline === undefined) return;
  checkOptions('options', deadline, known);
  const { timeoutMs, signal } = deadline;
  if (timeoutMs !== undefined && !(typeof timeoutMs === 'number' && timeoutMs >= 0)) {
    throw invalidArgument('timeoutMs', 'a number that is not negative', timeoutMs);
  }
  if (signal !== undefined && !isAbortSignal(signal)) {
    throw invalidArgument('signal', 'an AbortSignal', signal);
  }
  if (signal?.aborted) throw new AbortError(signal);
}

export function withDefaultTimeout(deadline: Deadline | undefined, timeoutMs: number): Deadline {
  return { timeoutMs: deadline?.timeoutMs ?? timeoutMs, signal: deadline?.signal };
}

/**
 * Calls `expire` when a checked deadline passes, unless the returned function is called first.
 * `waitingFor` completes the sentence "Timed out waiting for ...".
 */
export function watchDeadline(
  { timeoutMs = Infinity, signal }: Deadline = {},
  waitingFor: () => string,
  expire: (error: Error) => void,
): () => void {
  const stop = (): void => {
    clearTimeout(timer);
    stopListening?.();
  };
  const abort = (): void => {
    stop();
    expire(new AbortError(signal));
  };
  const timeOut = (): void => {
    stop();
    expire(new ShardwireError('ERR_TIMEOUT', `Timed out after ${timeoutMs} ms waiting for ${waitingFor()}.`));
  };
  const timer = timeoutMs <= MAX_TIMER_MS ? setTimeout(timeOut, timeoutMs) : undefined;
  const stopListening = signal && onAbort(signal, abort);
  return stop;
}

/** Settles as `work` does, unless a checked deadline passes first. That ends the waiting, not the work. */
export function within<T>(deadline: Deadline | undefined, waitingFor: () => string, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    void work.then(resolve, reject).finally(watchDeadline(deadline, waitingFor, reject));
  });
}

/** Settles as `work` does, or rejects with the signal's own reason. */
export function unlessAborted<T>(signal: AbortSignal, work: Promise<T>): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = (): void => reject(signal.reason as Error);
    if (signal.aborted) abort();
    void work.then(resolve, reject).finally(onAbort(signal, abort));
  });
}

/** Callers that wait for the same thing, each until its own deadline. */
export class Waiters {
  private readonly waiting = new Set<(error?: Error) => void>();

  /** `waitingFor` is needed with a timeout. */
  wait(deadline?: Deadline, waitingFor = (): string => 'something'): Promise<void> {
    return new Promise((resolve, reject) => {
      const settle = (error?: Error): void => {
        stopWatching();
        this.waiting.delete(settle);
        if (error) reject(error);
        else resolve();
      };
      const stopWatching = watchDeadline(deadline, waitingFor, settle);
      this.waiting.add(settle);
    });
  }

  settle(error?: Error): void {
    for (const settle of this.waiting) settle(error);
  }
}
