import { type Connection, createEngine, type EngineOptions } from 'shardwire';
import type { Handler, Library, Pipe } from './contender.js';

const CONNECTING_AT_ONCE = 50;

export function shardwire(options: EngineOptions, host: string): Library {
  const crowd: Connection[] = [];
  let connect: () => Promise<Connection>;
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
      connect = () => engine.connect(address);
      return pipeOf(await connect(), onMessage);
    },
    async crowd(count) {
      await Promise.all(crowd.splice(count).map((connection) => connection.close()));
      let missing = count - crowd.length;
      const join = async (): Promise<void> => {
        while (missing-- > 0) crowd.push(await connect());
      };
      await Promise.all(Array.from({ length: CONNECTING_AT_ONCE }, join));
    },
  };
}

function pipeOf(connection: Connection, onMessage: Handler): Pipe {
  const stream = connection.stream();
  stream.onView(onMessage);
  return { medium: connection.device, send: (message) => stream.send(message), drain: () => stream.drain() };
}
