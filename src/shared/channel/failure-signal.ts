import { bindToContext } from '../base/async-context.js';
import type { ShardwireError } from '../base/errors.js';
import { queueMicrotask } from '../base/timers.js';

/** A stream's `signal`. An AbortSignal costs as much as a short stream, so it is made on first use. */
export class FailureSignal {
  private cause: ShardwireError | undefined = undefined;
  private made: { readonly signal: AbortSignal; readonly abort: (cause: ShardwireError) => void } | undefined;

  /** It is up to date when this returns. */
  get signal(): AbortSignal {
    if (!this.made) {
      const controller = new AbortController();
      this.made = { signal: controller.signal, abort: bindToContext((cause) => controller.abort(cause)) };
    }
    if (this.cause && !this.made.signal.aborted) this.made.abort(this.cause);
    return this.made.signal;
  }

  /** Call it before settling the promises that tell of the same cause, so that they find the signal aborted. */
  abort(cause: ShardwireError): void {
    if (this.cause) return;
    this.cause = cause;
    const { made } = this;
    // Its listeners are the application's, and must not run within the engine's own steps.
    if (made) queueMicrotask(() => made.abort(cause));
  }
}
