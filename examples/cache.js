// A cache that another process reads with one-sided gets. None of the owner's code runs for them.
import { fork } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { createEngine } from 'shardwire';

const SLOTS = 1024;
const SLOT_BYTES = 256;
const engine = await createEngine();
const [address] = process.argv.slice(2);

if (!address) {
  // A get may tear, so a cache that changes needs a version or a checksum in each slot. This one is written once.
  const region = engine.allocate(SLOTS * SLOT_BYTES);
  const table = Buffer.from(region.bytes.buffer);
  for (let key = 0; key < SLOTS; key++) {
    table[key * SLOT_BYTES] = table.write(`the square of ${key} is ${key * key}`, key * SLOT_BYTES + 1);
  }
  const listener = await engine.listen({}, (connection) => {
    connection.stream().send(connection.expose(region, 'read').key);
  });
  fork(fileURLToPath(import.meta.url), [listener.address]).on('exit', () => engine.close());
} else {
  const connection = await engine.connect(address);
  const { value: regionKey } = await connection.stream()[Symbol.asyncIterator]().next();
  const table = await connection.openRegion(regionKey);
  const slot = Buffer.alloc(SLOT_BYTES);
  for (const key of [7, 1000]) {
    await table.get(key * SLOT_BYTES, slot);
    console.log(slot.toString('utf8', 1, 1 + slot[0]));
  }
  await engine.close();
}
