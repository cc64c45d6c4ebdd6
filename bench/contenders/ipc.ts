// The channel of child_process.fork with 'advanced' serialization. Each process has been given one end of it.
import type { Library, Pipe } from './contender.js';

export function ipc(): Library {
  let unwritten = 0;
  let wake: (() => void) | undefined;
  const onWritten = (): void => {
    if (--unwritten === 0) wake?.();
  };
  const pipe: Pipe = {
    medium: 'unix',
    send(message) {
      unwritten++;
      return process.send?.(message, onWritten) ?? false;
    },
    drain: () => new Promise<void>((resolve) => (wake = resolve)),
  };
  return {
    listen(accept) {
      process.on('message', accept(pipe) as (message: unknown) => void);
      return Promise.resolve('');
    },
    connect(_, onMessage) {
      process.on('message', onMessage as (message: unknown) => void);
      return Promise.resolve(pipe);
    },
  };
}
