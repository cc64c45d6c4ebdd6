import type { Stream } from '../../../shared/channel/api.js';
import type { Connection, Engine, Listener, ListenOptions } from '../../api.js';
import { PROTOCOL_ID, PerfStream } from './protocol.js';

export function listenForPerf(
  engine: Engine,
  options: ListenOptions,
  onClient: (connection: Connection) => void,
): Promise<Listener> {
  const decide: ListenOptions['decide'] = ({ privateData }) => ({
    accept: privateData.equals(PROTOCOL_ID),
    privateData: PROTOCOL_ID,
  });
  return engine.listen({ ...options, decide }, (connection) => {
    const echo = connection.stream(PerfStream.Echo);
    echo.onView((message) => reply(echo, message));

    const sink = connection.stream(PerfStream.Sink);
    let byteCount = 0;
    sink.onView(({ length }) => {
      byteCount += length;
      if (length > 0) return;
      reply(sink, String(byteCount));
      byteCount = 0;
    });
    onClient(connection);
  });
}

function reply(stream: Stream, message: Uint8Array | string): void {
  try {
    if (stream.send(message)) return;
  } catch {
    // The server is closing.
    return stream.destroy();
  }
  stream.pause();
  stream.drain().then(
    () => stream.resume(),
    () => stream.destroy(),
  );
}
