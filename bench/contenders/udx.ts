// udx-native's reliable stream over UDP, with the framing of tuned-net.
import { once } from 'node:events';
import type { Duplex } from 'node:stream';
import { type Accept, type Library, type Pipe, requirePeer } from './contender.js';
import { slabWriter } from './tuned-net.js';

interface UdxSocket extends NodeJS.EventEmitter {
  bind(port: number, host: string): void;
  address(): { port: number };
  send(bytes: Buffer, port: number, host: string): Promise<boolean>;
  setRecvBufferSize(byteCount: number): void;
  setSendBufferSize(byteCount: number): void;
}

interface UdxStream extends Duplex {
  connect(socket: UdxSocket, remoteId: number, port: number, host: string): void;
}

const Udx = requirePeer('udx-native') as new () => {
  createSocket(): UdxSocket;
  createStream(id: number): UdxStream;
};

const STREAM_ID = 1;
const SOCKET_BUFFER_BYTES = 4 << 20;
const HIGH_WATER_BYTES = 4 << 20;

export function udx(host: string): Library {
  const instance = new Udx();
  const socket = instance.createSocket();
  socket.bind(0, '0.0.0.0');
  socket.setRecvBufferSize(SOCKET_BUFFER_BYTES);
  socket.setSendBufferSize(SOCKET_BUFFER_BYTES);
  const open = (port: number, peer: string, accept: Accept): Pipe => {
    const stream = instance.createStream(STREAM_ID);
    stream.connect(socket, STREAM_ID, port, peer);
    const pipe = pipeOf(stream);
    read(stream, accept(pipe));
    return pipe;
  };
  return {
    listen(accept) {
      socket.once('message', (_, from: { host: string; port: number }) => open(from.port, from.host, accept));
      return Promise.resolve(String(socket.address().port));
    },
    async connect(port, onMessage) {
      for (let count = 0; count < 5; count++) await socket.send(Buffer.from('hello'), Number(port), host);
      return open(Number(port), host, () => onMessage);
    },
  };
}

function read(stream: UdxStream, onMessage: ReturnType<Accept>): void {
  const held = Buffer.alloc(2 << 20);
  let filled = 0;
  stream.on('data', (bytes: Buffer) => {
    filled += bytes.copy(held, filled);
    let read = 0;
    while (filled - read >= 4 && filled - read >= 4 + held.readUInt32LE(read)) {
      const end = read + 4 + held.readUInt32LE(read);
      onMessage(held.subarray(read + 4, end));
      read = end;
    }
    if (read > 0) filled = held.copy(held, 0, read, filled);
  });
}

function pipeOf(stream: UdxStream): Pipe {
  let unwritten = 0;
  const write = (bytes: Uint8Array): boolean => {
    unwritten = stream.write(bytes) ? 0 : unwritten + bytes.length;
    return unwritten < HIGH_WATER_BYTES;
  };
  const writeLarge = (message: Uint8Array): boolean => {
    write(new Uint8Array(Uint32Array.of(message.length).buffer));
    return write(message);
  };
  return {
    medium: 'udx',
    // It keeps what it is given until that is acknowledged, so no slab is free for reuse.
    send: slabWriter({ write, writableLength: Infinity }, writeLarge),
    drain: () => once(stream, 'drain').then(() => (unwritten = 0)),
  };
}
