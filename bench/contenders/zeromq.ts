// zeromq's PAIR sockets, with sends awaited one at a time as it requires.
import { tmpdir } from 'node:os';
import { type Handler, type Library, type Pipe, requirePeer } from './contender.js';
import { mediumOf } from './sockets.js';

interface PairSocket extends AsyncIterable<[Buffer]> {
  readonly lastEndpoint: string;
  bind(address: string): Promise<void>;
  connect(address: string): void;
  send(message: Uint8Array): Promise<void>;
}

const { Pair } = requirePeer('zeromq') as { Pair: new (options: object) => PairSocket };

const HIGH_WATER_BYTES = 1 << 20;

export function zeromq(host: string | undefined): Library {
  // The high-water marks stay as they are: lowering them on a connected socket can block it for good.
  const socket = new Pair({ linger: 0 });
  const read = async (onMessage: Handler): Promise<void> => {
    for await (const [message] of socket) onMessage(message);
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
    for (const message of queue) await socket.send(message);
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
