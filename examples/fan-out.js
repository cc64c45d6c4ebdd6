// One publisher, three subscribers. One of them stops reading: it misses updates, and holds up nobody.
import { createEngine } from 'shardwire';

const UPDATES = 1000;
const engine = await createEngine();

const feeds = [];
const listener = await engine.listen({}, (connection) => feeds.push({ stream: connection.stream(), isFull: false }));

function publish(update) {
  for (const feed of feeds) {
    if (feed.isFull || feed.stream.send(update)) continue;
    // `false` means that this message was taken, but that more would only pile up.
    feed.isFull = true;
    feed.stream.drain().then(
      () => (feed.isFull = false),
      () => feeds.splice(feeds.indexOf(feed), 1),
    );
  }
}

const subscribers = [];
for (const name of ['quick', 'also quick', 'slow']) {
  const subscriber = { name, count: 0, stream: (await engine.connect(listener.address)).stream() };
  subscriber.stream.onView(() => subscriber.count++);
  await subscriber.stream.flush();
  subscribers.push(subscriber);
}
subscribers[2].stream.pause();

for (let update = 0; update < UPDATES; update++) {
  publish(Buffer.alloc(32 * 1024, update));
  await new Promise((resolve) => setTimeout(resolve, 1));
}
subscribers[2].stream.resume();
await engine.close();
for (const { name, count } of subscribers) console.log(`${name}: ${count} of ${UPDATES}`);
