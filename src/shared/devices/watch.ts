import { setTimeout } from '../base/timers.js';
import { addon, checked, type Loop, WOULD_BLOCK } from '../native/addon.js';

/** Reads before yielding to the event loop. */
const MAX_AT_ONCE = 64;
/** A socket that cannot be read stays readable, and watching it would spin. */
const PAUSE_MS = 10;

/** Reads a socket that no shard owns, on the event loop. `readOne` returns its system call's result. */
export function watchSocket(socket: number, readOne: () => number): Loop {
  const resume = (): void => {
    if (loop.watch(socket) < 0) setTimeout(resume, PAUSE_MS).unref();
  };
  const loop = new addon.Loop(() => {
    let result = 0;
    for (let count = 0; count < MAX_AT_ONCE && result !== WOULD_BLOCK; count++) result = readOne();
    // libuv stops watching a socket that has reported an error, such as a port that is unreachable.
    loop.unwatch(socket);
    if (result < 0 && result !== WOULD_BLOCK) setTimeout(resume, PAUSE_MS).unref();
    else resume();
    return false;
  });
  const result = loop.watch(socket);
  if (result < 0) loop.close();
  checked(result, 'watch a socket');
  return loop;
}
