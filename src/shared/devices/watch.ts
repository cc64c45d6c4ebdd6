import { addon, checked, type Loop } from '../native/addon.js';

/** Before the event loop has its turn again. */
const MOST_AT_ONCE = 64;

/** Reads a socket that is no link's yet, on the event loop. `readOne` returns false when the socket is empty. */
export function watchSocket(socket: number, readOne: () => boolean): Loop {
  const loop = new addon.Loop(() => {
    for (let count = 0; count < MOST_AT_ONCE && readOne(); count++);
    // libuv stops watching a socket that has reported an error, such as a port that is unreachable.
    loop.unwatch(socket);
    loop.watch(socket);
    return false;
  });
  const result = loop.watch(socket);
  if (result < 0) loop.close();
  checked(result, 'watch a socket');
  return loop;
}
