import { Block } from '../../memory/block.js';
import { addon, type Loop } from '../../native/addon.js';
import { Segment, Size } from '../../wire/segment.js';
import { watchSocket } from '../watch.js';

const header = new Block(new ArrayBuffer(Size.Header));
const segment = new Segment(header.words);
const sendersPort = new Int32Array(1);

/** Shows only each datagram's header. */
export function readHeaders(
  socket: number,
  onDatagram: (segment: Segment, byteCount: number, port: number) => void,
): Loop {
  return watchSocket(socket, () => {
    const result = addon.receiveFrom(socket, header.bytes, sendersPort);
    if (result >= 0) onDatagram(segment, result, sendersPort[0]);
    return result;
  });
}
