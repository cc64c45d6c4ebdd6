import { type Connection, createEngine, type EngineOptions } from 'shardwire';
import type { Handler, Library, Pipe } from './contender.js';

export function shardwire(options: EngineOptions, host: string): Library {
  return {
    async listen(onMessage) {
      const engine = await createEngine(options);
      let accept: (pipe: Pipe) => void;
      const pipe = new Promise<Pipe>((resolve) => (accept = resolve));
      const { address } = await engine.listen({ host, insecure: true }, (connection) =>
        accept(pipeOf(connection, onMessage)),
      );
      return { address, pipe };
    },
    async connect(address, onMessage) {
      const engine = await createEngine(options);
      return pipeOf(await engine.connect(address), onMessage);
    },
  };
}

function pipeOf(connection: Connection, onMessage: Handler): Pipe {
  const stream = connection.stream();
  stream.onView(onMessage);
  return { medium: connection.device, send: (message) => stream.send(message), drain: () => stream.drain() };
}
