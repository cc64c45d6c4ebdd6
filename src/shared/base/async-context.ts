import { AsyncLocalStorage, AsyncResource } from 'node:async_hooks';

/** A resource always has its id and its trigger's. Node keeps what any AsyncLocalStorage holds under further symbols. */
const ID_COUNT = 2;

/** Every engine's handlers run from one loop, so they must not see the AsyncLocalStorage of whoever made the first. */
export const outsideCallersContext = AsyncLocalStorage.snapshot();

function capture(): AsyncResource {
  return new AsyncResource('shardwire');
}

function holdsStores(resource: AsyncResource): boolean {
  return (
    Object.getOwnPropertySymbols(resource).filter((key) => Reflect.get(resource, key) !== undefined).length > ID_COUNT
  );
}

/** The one whose handler last ran in the engine's own context. Nobody else can have entered a store there since. */
let lastInPlace: HandlerContext | undefined;

/** The async context in which a handler was set. */
export class HandlerContext {
  private readonly resource = capture();
  private readonly isEmpty = !holdsStores(this.resource);

  run(call: () => void): void {
    this.resource.runInAsyncScope(call);
  }

  /** For the engine's own loop. Entering a context costs a quarter of a round trip, so two empty ones count as one. */
  runFromLoop(call: () => void): void {
    if (lastInPlace !== this && (!this.isEmpty || holdsStores(capture()))) return this.run(call);
    // eslint-disable-next-line @typescript-eslint/no-this-alias
    lastInPlace = this;
    call();
  }
}

/** Each call gets a copy of the caller's present context, so that what one enters with `enterWith` stays its own. */
export function bindToContext<T, R>(handler: (argument: T) => R): (argument: T) => R {
  const resource = capture();
  return (argument) => resource.runInAsyncScope(capture).runInAsyncScope(handler, undefined, argument);
}
