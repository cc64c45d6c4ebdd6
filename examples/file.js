// Copies a file to a new one through a connection, with back-pressure from end to end: node examples/file.js FROM TO
import { createReadStream, createWriteStream } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import { createEngine } from 'shardwire';

const [from, to] = process.argv.slice(2);
if (!to) {
  console.error('Usage: node file.js FROM TO');
  process.exit(2);
}

const engine = await createEngine();
const listener = await engine.listen({}, (connection) => {
  pipeline(connection.stream().toDuplex(), createWriteStream(to, { flags: 'wx' })).then(
    () => connection.close(),
    (error) => {
      console.error(error.message);
      connection.destroy();
    },
  );
});

const connection = await engine.connect(listener.address);
await pipeline(createReadStream(from, { highWaterMark: 1 << 20 }), connection.stream().toDuplex());
// The receiver closes once the file is written.
const failure = await connection.closed;
await engine.close();
if (failure) throw failure;
console.log(`Copied ${connection.stats().bytesSent} bytes.`);
