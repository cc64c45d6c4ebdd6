import { Block } from '../../memory/block.js';
import { addon, ADDRESS_BYTES, type Loop } from '../../native/addon.js';
import { PROVEN_SEGMENT_BYTES } from '../../wire/path-segment.js';
import { Segment } from '../../wire/segment.js';
import { watchSocket } from '../watch.js';

const head = new Block(new ArrayBuffer(PROVEN_SEGMENT_BYTES));
const segment = new Segment(head.words);
const sender = Buffer.alloc(ADDRESS_BYTES);

/** Reads each datagram's first bytes: its header, and its HMAC if any. They are valid until the callback returns. */
export function readHeaders(
  socket: number,
  onDatagram: (segment: Segment, byteCount: number, sender: Buffer, head: Uint8Array) => void,
): Loop {
  return watchSocket(socket, () => {
    const result = addon.receiveFrom(socket, head.bytes, sender);
    if (result >= 0) onDatagram(segment, result, sender, head.bytes);
    return result;
  });
}
