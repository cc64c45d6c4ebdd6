// @grpc/grpc-js with bidirectional streaming calls of raw bytes, so that no time goes to protobuf.
import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import type { Duplex } from 'node:stream';
import { promisify } from 'node:util';
import { type Library, type Pipe, requirePeer, type Sending } from './contender.js';
import { mediumOf } from './sockets.js';

interface Server {
  register(path: string, handler: (call: Duplex) => void, write: typeof raw, read: typeof raw, type: 'bidi'): boolean;
  bindAsync(address: string, credentials: unknown, done: (error: Error | null, port: number) => void): void;
}

interface Client {
  makeBidiStreamRequest(path: string, write: typeof raw, read: typeof raw): Duplex;
}

const library = requirePeer('@grpc/grpc-js') as {
  Server: new (options: object) => Server;
  Client: new (address: string, credentials: unknown, options: object) => Client;
} & Record<'ServerCredentials' | 'credentials', { createInsecure(): unknown }>;

const PATH = '/bench.Bench/Pipe';
const OPTIONS = {
  'grpc.max_receive_message_length': -1,
  'grpc.enable_retries': 0,
  'grpc.enable_channelz': 0,
  'grpc.enable_http_proxy': 0,
  'grpc-node.flow_control_window': 16 << 20,
};

const raw = (message: Buffer): Buffer => message;

export function grpc(host: string | undefined): Library {
  const pipeOf = (call: Duplex): Pipe => ({ ...sendingOn(call), medium: mediumOf(host) });
  return {
    async listen(accept) {
      const server = new library.Server(OPTIONS);
      server.register(PATH, (call) => call.on('data', accept(pipeOf(call))), raw, raw, 'bidi');
      const file = `${tmpdir()}/shardwire-bench-${process.pid}`;
      process.on('exit', () => rmSync(file, { force: true }));
      const bind = promisify(server.bindAsync.bind(server));
      const port = await bind(host ? `${host}:0` : `unix:${file}`, library.ServerCredentials.createInsecure());
      return host ? `${host}:${port}` : `unix:${file}`;
    },
    connect(address, onMessage) {
      const client = new library.Client(address, library.credentials.createInsecure(), OPTIONS);
      const call = (): Duplex => client.makeBidiStreamRequest(PATH, raw, raw).on('error', () => undefined);
      return Promise.resolve({ ...pipeOf(call().on('data', onMessage)), openSecond: () => sendingOn(call()) });
    },
  };
}

function sendingOn(call: Duplex): Sending {
  return { send: (message) => call.write(message), drain: () => once(call, 'drain') };
}
