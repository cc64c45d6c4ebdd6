// ws with binary messages, without compression or masking, and corked until the end of the tick.
import { type EventEmitter, once } from 'node:events';
import { createServer, type IncomingMessage } from 'node:http';
import { connect, type Socket } from 'node:net';
import { type Library, type Pipe, requirePeer } from './contender.js';
import { listenOn, mediumOf, targetOf } from './sockets.js';

interface WebSocket extends EventEmitter {
  send(message: Uint8Array): void;
}

const ws = requirePeer('ws') as {
  WebSocket: new (url: string, options: object) => WebSocket;
  WebSocketServer: new (options: object) => EventEmitter;
};

const OPTIONS = { perMessageDeflate: false, maxPayload: 0 };
const HIGH_WATER_BYTES = 1 << 20;

export function webSockets(host: string | undefined): Library {
  return {
    listen(accept) {
      const server = createServer();
      new ws.WebSocketServer({ ...OPTIONS, server }).on(
        'connection',
        (webSocket: WebSocket, request: IncomingMessage) =>
          webSocket.on('message', accept(pipeOf(webSocket, request.socket, host))),
      );
      return listenOn(server, host);
    },
    async connect(address, onMessage) {
      const socket = connect(targetOf(address, host));
      // A mask of zeros is not applied.
      const options = { ...OPTIONS, createConnection: () => socket, generateMask: (mask: Buffer) => mask.fill(0) };
      const webSocket = new ws.WebSocket('ws://bench', options).on('message', onMessage);
      await once(webSocket, 'open');
      return pipeOf(webSocket, socket, host);
    },
  };
}

function pipeOf(webSocket: WebSocket, socket: Socket, host: string | undefined): Pipe {
  const uncork = (): void => socket.uncork();
  return {
    medium: mediumOf(host),
    send(message) {
      if (socket.writableCorked === 0) {
        socket.cork();
        process.nextTick(uncork);
      }
      webSocket.send(message);
      return socket.writableLength < HIGH_WATER_BYTES;
    },
    drain: () => once(socket, 'drain'),
  };
}
