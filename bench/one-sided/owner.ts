// The process whose region is used. It also takes the messages that are sent for comparison.
import { createEngine } from 'shardwire';

const [device, regionBytes] = process.argv.slice(2);
const engine = await createEngine({ devices: [device] });
const region = engine.allocate(Number(regionBytes));
const { address } = await engine.listen({}, (connection) => {
  connection.stream().send(connection.expose(region, 'readwrite').key);
  for (const id of [1, 2, 3, 4]) connection.stream(id).onView(() => undefined);
});
process.send?.(address);
process.on('disconnect', () => process.exit());
