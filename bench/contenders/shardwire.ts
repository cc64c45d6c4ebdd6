import { type Connection, createEngine, type Stream } from 'shardwire';
import type { Contender, Handler, Library, Pipe, Sending } from './contender.js';

export async function shardwire(contender: Contender & { library: 'shardwire' }): Promise<Library> {
  const { device, progress, rails, host, receiver = 'onView' } = contender;
  const engine = await createEngine({ devices: device ? [device] : undefined, progress, rails });
  return {
    async listen(accept) {
      const listener = await engine.listen({ host, insecure: true }, (connection) => {
        const onMessage = accept(pipeOf(connection));
        connection.stream()[receiver](onMessage);
        connection.onStream((stream) => stream[receiver](onMessage));
      });
      return listener.address;
    },
    async connect(address, onMessage: Handler) {
      const connection = await engine.connect(address);
      connection.stream()[receiver](onMessage);
      return pipeOf(connection);
    },
  };
}

function pipeOf(connection: Connection): Pipe {
  return {
    ...sendingOn(connection.stream()),
    medium: connection.device,
    openSecond: () => sendingOn(connection.openStream()),
    close: () => connection.close(),
  };
}

function sendingOn(stream: Stream): Sending {
  return { send: (message) => stream.send(message), drain: () => stream.drain() };
}
