import { Socket } from 'node:net';
import { OTHER_RUNTIME } from '../../native/system.js';

/** For all sockets of a thread. */
let buffer: Uint8Array | undefined;
const BUFFER_BYTES = 128 * 1024;

/**
 * Starts reading, and returns the socket to use from now on. A chunk is valid until `onChunk` returns.
 *
 * With 'data' events Node allocates for each read, and collecting that costs more than all the rest. Only a new socket
 * can be given `onread`, so one takes over the handle.
 */
export function readSocket(socket: Socket, onChunk: (chunk: Uint8Array) => void): Socket {
  const holdsBytes = socket.readableLength + socket.writableLength > 0;
  if (OTHER_RUNTIME || holdsBytes || !socket.readable) return socket.on('data', onChunk).resume();
  const former = socket as unknown as { _handle: unknown };
  const onread = {
    buffer: (buffer ??= new Uint8Array(BUFFER_BYTES)),
    callback: (length: number, bytes: Uint8Array) => onChunk(bytes.subarray(0, length)),
  };
  const options = { handle: former._handle, allowHalfOpen: socket.allowHalfOpen, onread };
  former._handle = null;
  socket.destroy();
  return new Socket(options);
}
