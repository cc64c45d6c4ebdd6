// node:net as most people write it: a u32 length before each message, corked until the end of the tick, and 'data' events.
import { once } from 'node:events';
import { connect, createServer, type Socket } from 'node:net';
import type { Handler, Library, Pipe } from './contender.js';
import { listenOn, mediumOf, targetOf } from './sockets.js';

const HIGH_WATER_BYTES = 64 << 10;
export const MAX_COPIED_BYTES = 8192;

export function ordinaryNet(host: string | undefined): Library {
  const pipeOf = (socket: Socket): Pipe => ({
    medium: mediumOf(host),
    send: corkedWriter(socket.setNoDelay(true)),
    drain: () => once(socket, 'drain'),
  });
  return {
    listen(accept) {
      const onSocket = (socket: Socket): Socket => socket.on('data', chunkReader(accept(pipeOf(socket))));
      return listenOn(createServer({ highWaterMark: HIGH_WATER_BYTES }, onSocket), host);
    },
    async connect(address, onMessage) {
      const socket = connect({ ...targetOf(address, host), ...{ highWaterMark: HIGH_WATER_BYTES } });
      await once(socket, 'connect');
      return pipeOf(socket.on('data', chunkReader(onMessage)));
    },
  };
}

export function corkedWriter(socket: Socket): Pipe['send'] {
  let isCorked = false;
  const uncork = (): void => {
    isCorked = false;
    socket.uncork();
  };
  return (message) => {
    if (!isCorked) {
      isCorked = true;
      socket.cork();
      process.nextTick(uncork);
    }
    const isCopied = message.length <= MAX_COPIED_BYTES;
    const frame = Buffer.allocUnsafe(isCopied ? 4 + message.length : 4);
    frame.writeUInt32LE(message.length);
    if (isCopied) frame.set(message, 4);
    const hasRoom = socket.write(frame);
    return isCopied ? hasRoom : socket.write(message);
  };
}

/** A view where a message lies in one chunk, and otherwise a single concat. */
function chunkReader(onMessage: Handler): (chunk: Buffer) => void {
  let parts: Buffer[] = [];
  let heldBytes = 0;
  let neededBytes = 4;
  return (chunk) => {
    let bytes = chunk;
    if (heldBytes > 0) {
      parts.push(chunk);
      heldBytes += chunk.length;
      if (heldBytes < neededBytes) return;
      bytes = Buffer.concat(parts, heldBytes);
    }
    let at = 0;
    for (; ; at += neededBytes) {
      neededBytes = bytes.length - at < 4 ? 4 : 4 + bytes.readUInt32LE(at);
      if (at + neededBytes > bytes.length) break;
      onMessage(bytes.subarray(at + 4, at + neededBytes));
    }
    heldBytes = bytes.length - at;
    parts = heldBytes > 0 ? [bytes.subarray(at)] : [];
  };
}
