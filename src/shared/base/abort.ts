// One signal may serve any number of calls. Each signal gets a single listener, and only while a call waits on it:
// Node warns of a leak beyond ten, and walks the whole list to add one.
import { addAbortListener } from 'node:events';
import { isObject } from './checks.js';
import { throwLater } from './errors.js';
import { queueMicrotask } from './timers.js';

interface Subscription {
  readonly handlers: Set<() => void>;
  readonly dispatch: () => void;
}

const subscriptions = new WeakMap<AbortSignal, Subscription>();

/** By its shape, since a test runner's DOM has a class of its own. */
export function isAbortSignal(value: unknown): value is AbortSignal {
  return (
    isObject(value) &&
    typeof value.aborted === 'boolean' &&
    typeof value.addEventListener === 'function' &&
    typeof value.removeEventListener === 'function'
  );
}

/**
 * Calls `handler` once when the signal aborts, or in a microtask if it has, unless the returned function is called
 * first. Handlers run in the order in which they came.
 */
export function onAbort(signal: AbortSignal, handler: () => void): () => void {
  const { handlers, dispatch } = subscriptions.get(signal) ?? subscribe(signal);
  if (signal.aborted) queueMicrotask(dispatch);
  // Unlike addEventListener, this is proof against another listener's stopImmediatePropagation.
  else if (handlers.size === 0) addAbortListener(signal, dispatch);
  handlers.add(handler);
  return () => {
    if (handlers.delete(handler) && handlers.size === 0) signal.removeEventListener('abort', dispatch);
  };
}

function subscribe(signal: AbortSignal): Subscription {
  const handlers = new Set<() => void>();
  const dispatch = (): void => {
    for (const handler of handlers) {
      handlers.delete(handler);
      try {
        handler();
      } catch (thrown) {
        throwLater(thrown);
      }
    }
  };
  const subscription = { handlers, dispatch };
  subscriptions.set(signal, subscription);
  return subscription;
}
