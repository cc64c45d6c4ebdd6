// An echo server and its client. They share a process here, but need not.
import { createEngine } from 'shardwire';

const engine = await createEngine();

const listener = await engine.listen({}, (connection) => {
  const stream = connection.stream();
  stream.onMessage((message) => stream.send(message));
});

const connection = await engine.connect(listener.address);
const stream = connection.stream();
stream.send('hello');
for await (const message of stream) {
  console.log(`${message} came back over ${connection.device}`);
  break;
}

await engine.close();
