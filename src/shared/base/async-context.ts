import { AsyncResource } from 'node:async_hooks';

/** The caller's async context, for handlers that the engine calls later. */
export function captureContext(): AsyncResource {
  return new AsyncResource('shardwire');
}

/** Each call gets a copy of the caller's present context, so that what one enters with `enterWith` stays its own. */
export function bindToContext<T, R>(handler: (argument: T) => R): (argument: T) => R {
  const context = captureContext();
  return (argument) => context.runInAsyncScope(captureContext).runInAsyncScope(handler, undefined, argument);
}
