import { Block } from '../../memory/block.js';
import { addon, checked, type Loop, WOULD_BLOCK } from '../../native/addon.js';
import { Segment, Size } from '../../wire/segment.js';

/** Before the event loop has its turn again. */
const MOST_AT_ONCE = 64;

const header = new Block(new ArrayBuffer(Size.Header));
const segment = new Segment(header.words);
const sendersPort = new Int32Array(1);

/** Reads a socket that is no link's yet, on the event loop. It shows only each datagram's header. */
export function readHeaders(
  socket: number,
  onDatagram: (segment: Segment, byteCount: number, port: number) => void,
): Loop {
  const loop = new addon.Loop(() => {
    for (let count = 0; count < MOST_AT_ONCE; count++) {
      const result = addon.receiveFrom(socket, header.bytes, sendersPort);
      if (result === WOULD_BLOCK) break;
      if (result >= 0) onDatagram(segment, result, sendersPort[0]);
    }
    // libuv stops watching a socket that has reported an error, such as a port that is unreachable.
    loop.unwatch(socket);
    loop.watch(socket);
    return false;
  });
  const result = loop.watch(socket);
  if (result < 0) loop.close();
  checked(result, 'watch a UDP socket');
  return loop;
}
