// What exercise.js has each of two runtimes do. As a program, it does what the file in its argument says.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readFileSync, renameSync, writeFileSync } from 'node:fs';
import { createEngine, joinGroup } from 'shardwire';
import { collect, countPatterns, echo, MiB, pattern } from '../support/tools.js';

const SIZES = [0, 64, 70_000, 9 * MiB];

export function serve(engine, onDone = () => {}) {
  return engine.listen({}, (connection) => {
    connection.onStream(echo);
    connection.onRequest(({ method, data }) => {
      if (method === 'done') connection.closed.then(onDone);
      if (method !== 'subscribe') return data;
      const publisher = engine.publisher();
      publisher.add(connection.stream(1));
      for (let index = 0; index < 1000; index++) publisher.send(pattern(100, index));
      publisher.end();
      return '';
    });
  });
}

export async function ask(engine, address) {
  const connection = await engine.connect(address);
  const stream = connection.openStream();
  for (const size of SIZES) stream.send(pattern(size));
  stream.end();
  const echoes = await collect(stream);
  assert.ok(echoes.length === SIZES.length && echoes.every((each, index) => each.equals(pattern(SIZES[index]))));

  const duplex = connection.openStream().toDuplex();
  duplex.end('by a Duplex');
  assert.equal(String(await once(duplex, 'data')), 'by a Duplex');

  await connection.request('subscribe', '');
  assert.equal(await countPatterns(connection.stream(1), 100), 1000);
  await connection.close();

  const client = engine.client(address);
  assert.equal(String(await client.request('done', 'by a client')), 'by a client');
  await client.close();
}

export async function reduce(engine, variables) {
  Object.assign(process.env, variables);
  const group = await joinGroup(engine);
  const sums = await group.allReduce(new Float32Array(MiB).fill(group.rank + 1), 'sum');
  assert.ok(sums.every((sum) => sum === 3));
  await group.close();
}

if (process.argv.at(-1) === 'order.json') {
  const { role, options, address, variables } = JSON.parse(readFileSync('order.json', 'utf8'));
  const report = (fields) => {
    writeFileSync('draft.json', JSON.stringify(fields));
    renameSync('draft.json', 'report.json');
  };
  let engine;
  try {
    engine = await createEngine(options);
    if (role === 'listener') report({ address: (await serve(engine, () => engine.close())).address });
    else await (role === 'client' ? ask(engine, address) : reduce(engine, variables)).then(() => report({}));
  } catch (error) {
    if (error.code !== 'ERR_UNSUPPORTED') throw error;
    report({ unsupported: error.message });
  }
  if (role !== 'listener') await engine?.close();
}
