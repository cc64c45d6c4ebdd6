// node:net at its best: messages with a u32 length, small ones gathered in a slab, large ones written uncopied, and
// reads straight into one reused buffer.
import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type OnReadOpts, Socket } from 'node:net';
import type { Handler, Library, Pipe } from './contender.js';

const HIGH_WATER_BYTES = 1 << 20;
const LARGEST_COPIED_BYTES = 8192;
const SLAB_BYTES = 256 << 10;
const READ_BUFFER_BYTES = 4 << 20;

export function tunedNet(kind: 'unix' | 'tcp', host: string): Library {
  const pipeOf = (socket: Socket): Pipe => ({
    medium: kind,
    send: slabWriter(socket.setNoDelay(true)),
    drain: () => once(socket, 'drain'),
  });
  const optionsFor = (onMessage: Handler): object => ({ highWaterMark: HIGH_WATER_BYTES, onread: reader(onMessage) });
  return {
    async listen(onMessage) {
      const server = createServer({ pauseOnConnect: true, highWaterMark: HIGH_WATER_BYTES });
      const path = `\0shardwire-bench-${process.pid}`;
      await once(server.listen(kind === 'unix' ? { path } : { host, port: 0 }), 'listening');
      const pipe = once(server, 'connection').then(([accepted]) => {
        // An accepted socket has no public way to take `onread`.
        const handle = (accepted as { _handle: unknown })._handle;
        return pipeOf(new Socket({ ...optionsFor(onMessage), handle } as object));
      });
      return { address: kind === 'unix' ? path : String((server.address() as AddressInfo).port), pipe };
    },
    async connect(address, onMessage) {
      const target = kind === 'unix' ? { path: address } : { host, port: Number(address) };
      const socket = connect({ ...target, ...optionsFor(onMessage) });
      await once(socket, 'connect');
      return pipeOf(socket);
    },
  };
}

function slabWriter(socket: Socket): Pipe['send'] {
  let slab = Buffer.allocUnsafeSlow(SLAB_BYTES);
  let start = 0;
  let position = 0;
  let flushQueued = false;
  let corked = false;

  const flush = (): boolean => {
    const from = start;
    start = position;
    return from === position || socket.write(slab.subarray(from, position));
  };
  const flushAtTick = (): void => {
    flushQueued = false;
    flush();
  };
  const uncork = (): void => {
    corked = false;
    socket.uncork();
  };
  const writeLarge = (message: Uint8Array): boolean => {
    flush();
    if (!corked) {
      corked = true;
      socket.cork();
      process.nextTick(uncork);
    }
    const header = Buffer.allocUnsafe(4);
    header.writeUInt32LE(message.length);
    socket.write(header);
    return socket.write(message);
  };

  return (message) => {
    const { length } = message;
    if (length > LARGEST_COPIED_BYTES) return writeLarge(message);
    let hasRoom = true;
    if (position + 4 + length > SLAB_BYTES) {
      hasRoom = flush();
      if (socket.writableLength > 0) slab = Buffer.allocUnsafeSlow(SLAB_BYTES);
      start = position = 0;
    }
    slab[position] = length;
    slab[position + 1] = length >>> 8;
    slab[position + 2] = slab[position + 3] = 0;
    slab.set(message, position + 4);
    position += 4 + length;
    if (!flushQueued) {
      flushQueued = true;
      process.nextTick(flushAtTick);
    }
    return hasRoom;
  };
}

function reader(onMessage: Handler): OnReadOpts {
  const buffer = new ArrayBuffer(READ_BUFFER_BYTES);
  const bytes = new Uint8Array(buffer);
  const lengths = new DataView(buffer);
  let read = 0;
  let written = 0;
  return {
    buffer: () => bytes.subarray(written),
    callback(count) {
      written += count;
      while (written - read >= 4) {
        const length = lengths.getUint32(read, true);
        if (read + 4 + length > written) break;
        onMessage(new Uint8Array(buffer, read + 4, length));
        read += 4 + length;
      }
      if (read === written) {
        read = written = 0;
      } else if (read > READ_BUFFER_BYTES / 2) {
        bytes.copyWithin(0, read, written);
        written -= read;
        read = 0;
      }
      return true;
    },
  };
}
