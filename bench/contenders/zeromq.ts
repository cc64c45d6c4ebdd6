// zeromq's PAIR sockets, with sends awaited one at a time as it requires.
import { tmpdir } from 'node:os';
import { type Handler, type Library, type Pipe, requirePeer } from './contender.js';
import { mediumOf } from './sockets.js';

interface PairSocket {
  readonly lastEndpoint: string;
  bind(address: string): Promise<void>;
  connect(address: string): void;
  send(message: Uint8Array): Promise<void>;
  receive(): Promise<[Buffer]>;
}

const { Pair } = requirePeer('zeromq') as { Pair: new (options: object) => PairSocket };

const HIGH_WATER_BYTES = 1 << 20;
/** A socket that waits to read and to write has one edge for both, and can miss it. A timeout makes it look again. */
const LOOK_AGAIN_MS = 100;

function ignoreTimeout(error: unknown): void {
  if ((error as { code?: string }).code !== 'EAGAIN') throw error;
}

export function zeromq(host: string | undefined): Library {
  // The high-water marks stay as they are: lowering them on a connected socket can block it for good.
  const socket = new Pair({ linger: 0, receiveTimeout: LOOK_AGAIN_MS, sendTimeout: LOOK_AGAIN_MS });
  const read = async (onMessage: Handler): Promise<void> => {
    for (;;) {
      try {
        onMessage((await socket.receive())[0]);
      } catch (error) {
        ignoreTimeout(error);
      }
    }
  };
  return {
    async listen(accept) {
      await socket.bind(host ? `tcp://${host}:*` : `ipc://@${tmpdir()}/shardwire-bench-${process.pid}`);
      void read(accept(pipeOf(socket, host)));
      return socket.lastEndpoint;
    },
    connect(address, onMessage) {
      socket.connect(address);
      void read(onMessage);
      return Promise.resolve(pipeOf(socket, host));
    },
  };
}

function pipeOf(socket: PairSocket, host: string | undefined): Pipe {
  const queue: Uint8Array[] = [];
  let queuedBytes = 0;
  let pumping: Promise<void> | undefined;
  const pump = async (): Promise<void> => {
    for (let sent = 0; sent < queue.length;) {
      try {
        await socket.send(queue[sent]);
        sent++;
      } catch (error) {
        ignoreTimeout(error);
      }
    }
    queue.length = queuedBytes = 0;
    pumping = undefined;
  };
  return {
    medium: mediumOf(host),
    send(message) {
      queue.push(message);
      queuedBytes += message.length;
      pumping ??= pump();
      return queuedBytes < HIGH_WATER_BYTES;
    },
    drain: () => pumping ?? Promise.resolve(),
  };
}
