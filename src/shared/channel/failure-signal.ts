import { bindToContext } from '../base/async-context.js';
import type { ShardwireError } from '../base/errors.js';
import { queueMicrotask } from '../base/timers.js';

/** A stream's `signal`. An AbortSignal costs as much as a short stream, so it is made on first use. */
export class FailureSignal {
  private cause: ShardwireError | undefined = undefined;
  private made: AbortSignal | undefined = undefined;
  private dispatch: ((cause: ShardwireError) => void) | undefined = undefined;

  get signal(): AbortSignal {
    if (this.made) return this.made;
    if (this.cause) return (this.made = AbortSignal.abort(this.cause));
    const controller = new AbortController();
    this.dispatch = bindToContext((cause) => controller.abort(cause));
    return (this.made = controller.signal);
  }

  /** Call it before settling the promises that tell of the same cause, so that they find the signal aborted. */
  abort(cause: ShardwireError): void {
    if (this.cause) return;
    this.cause = cause;
    const { dispatch } = this;
    // Its listeners are the application's, and must not run within the engine's own steps.
    if (dispatch) queueMicrotask(() => dispatch(cause));
  }
}
