// A server hands each connection to a piscina pool, where a thread hashes what the client sends.
import { createHash } from 'node:crypto';
import { Piscina } from 'piscina';
import { attach, createEngine } from 'shardwire';

export default async function serve(handle) {
  const channel = attach(handle);
  const stream = channel.stream();
  const hash = createHash('sha256');
  for await (const message of stream) hash.update(message);
  stream.send(hash.digest('hex'));
  await channel[Symbol.asyncDispose]();
}

if (!Piscina.isWorkerThread) {
  const pool = new Piscina({ filename: import.meta.url, maxThreads: 2 });
  const engine = await createEngine();
  const listener = await engine.listen({}, (connection) => {
    pool.run(connection.share()).catch(() => connection.destroy());
  });

  for (const text of ['abc', 'shardwire', 'a longer text']) {
    const stream = (await engine.connect(listener.address)).stream();
    stream.send(text);
    stream.end();
    for await (const digest of stream) {
      console.log(`${text}: ${String(digest).slice(0, 16)}`);
      break;
    }
  }
  await engine.close();
  await pool.close();
}
