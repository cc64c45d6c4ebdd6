// Terminates a thread at each of its atomic writes in turn: every step by which it shows anything to another thread.
// @module-tag slow
import { once } from 'node:events';
import { describe, expect, test } from 'vitest';
import { DEVICES, sharePair } from '../../support/peer.js';
import { countBySender } from '../../support/senders.js';
import { startThread } from '../../support/thread.js';
import { collect, isPattern, pattern } from '../../support/tools.js';

async function runUntilStep(context, { source, step, argument }) {
  const { parentPort, block } = context;
  const steps = { count: 0 };
  for (const name of ['store', 'add', 'or', 'exchange', 'compareExchange']) {
    const original = Atomics[name];
    Atomics[name] = (...args) => {
      if (++steps.count === step) {
        parentPort.postMessage('stopped');
        block(Infinity);
      }
      return original(...args);
    };
  }
  await (0, eval)(`(${source})`)({ ...context, steps }, argument);
  steps.count = Infinity;
  return 'finished';
}

/** False if the action had fewer steps. */
async function terminateAt(step, action, argument) {
  const { worker } = startThread(runUntilStep, { source: action.toString(), step, argument });
  const [news] = await once(worker, 'message');
  await worker.terminate();
  return news === 'stopped';
}

const sharedWords = (count) => new Int32Array(new SharedArrayBuffer(4 * count));

describe.each(DEVICES)('over %s, a thread that is terminated at any step', (device) => {
  const connect = sharePair({ device, options: { devices: [device] } });

  test('of publishing loses nothing that was confirmed, and leaves whole messages', async () => {
    const { peer, connection } = await connect(countBySender);
    const publish = ({ attach, pattern }, { handle, sender, confirmed }) => {
      const channel = attach(handle);
      // Alone, packed, in a new extent, in parts, and queued behind those.
      for (const [index, size] of [10, 10, 10, 5000, 1.2e6, 10, 6e6, 10].entries()) {
        if (channel.stream(1).send([Uint32Array.of(sender, index), pattern(size, index)])) confirmed[0] = index + 1;
      }
    };
    const confirmedCounts = [];
    for (let goesOn = true; goesOn;) {
      const [sender, confirmed] = [confirmedCounts.length + 1, sharedWords(1)];
      goesOn = await terminateAt(sender, publish, { handle: connection.share(), sender, confirmed });
      connection.stream(1).send([Uint32Array.of(0, sender - 1), pattern(10, sender - 1)]);
      await connection.stream(1).flush();
      confirmedCounts.push(confirmed[0]);
    }
    await connection.close();
    const [ownCount, ...counts] = await peer.run(({ state }) => state.counts);
    expect(ownCount).toBe(confirmedCounts.length);
    expect(confirmedCounts.filter((count, index) => !((counts[index] ?? 0) >= count))).toEqual([]);
    expect(new Set(confirmedCounts).size).toBeGreaterThan(4);
  });

  // Apart from the above, whose count of steps varies from run to run by more than these have.
  test('of opening and ending a stream leaves it whole or reset', async () => {
    const { peer, connection } = await connect();
    await peer.run(({ connection, state, outcomeOf }) => {
      state.outcomes = [];
      connection.onStream((stream) => state.outcomes.push(outcomeOf(stream).finally(() => stream.end())));
    });
    const open = ({ attach }, handle) => {
      const opened = attach(handle).openStream();
      opened.send('sent');
      opened.end();
    };
    for (let step = 1, goesOn = true; goesOn; step++) {
      goesOn = await terminateAt(step, open, connection.share());
      // An id that the thread took, and never told of, comes up with the next.
      const own = connection.openStream();
      own.send('own');
      own.end();
      await own.flush();
    }
    await connection.close();
    const outcomes = await peer.run(({ state }) => Promise.all(state.outcomes));
    expect(new Set(outcomes.map(String))).toEqual(new Set(['own,', 'ERR_RESET', 'sent,ERR_RESET', 'sent,']));
  });

  test('of taking, using and freeing the receiver role leaves the next receiver neither a gap nor a repeat', async () => {
    const { peer, connection } = await connect();
    const handle = connection.share();
    const sizes = [10, 700, 10, 3000, 10, 20_000, 10, 10];
    const receive = async ({ attach, isPattern }, { handle, id, sizes, count }) => {
      const channel = attach(handle);
      await new Promise((resolve) =>
        channel.stream(id).onView((view) => {
          count[0] = isPattern(view, sizes[count[0]], count[0]) ? count[0] + 1 : -1;
          if (count[0] === sizes.length - 2) resolve(channel.stream(id).pause());
        }),
      );
      await channel[Symbol.asyncDispose]();
    };
    const counts = new Set();
    for (let id = 1, goesOn = true; goesOn; id++) {
      const count = sharedWords(1);
      await peer.run(
        async ({ connection, pattern }, [id, sizes]) => {
          // One at a time, so that the backlog grows by several extents.
          for (const [index, size] of sizes.entries()) {
            connection.stream(id).send(pattern(size, index));
            await connection.stream(id).flush();
          }
          connection.stream(id).end();
        },
        [id, sizes],
      );
      goesOn = await terminateAt(id, receive, { handle, id, sizes, count });
      const rest = await collect(connection.stream(id));
      const [seen] = count;
      expect(rest.map((message, index) => isPattern(message, sizes[seen + index], seen + index))).toEqual(
        sizes.slice(seen).map(() => true),
      );
      counts.add(seen);
    }
    expect(counts.size).toBeGreaterThan(3);
  });

  test('of accepting streams leaves those that its handler has not seen to another', async () => {
    const { peer, engine } = await connect();
    const accept = ({ attach, steps }, { handle, seen, from }) =>
      new Promise((resolve) => {
        if (from > 0) steps.count = -Infinity;
        attach(handle).onStream(() => {
          if (++seen[0] === from) steps.count = 0;
          if (seen[0] === 3) resolve();
        });
      });
    const seenCounts = new Set();
    // How many steps the thread spends waiting for a stream varies, so they are counted from the last that it has seen.
    for (let from = 0, step = 1, goesOn = true; goesOn; step++) {
      const [connection, seen] = [await peer.connectFrom(engine), sharedWords(1)];
      const outcomes = peer.run(({ connection, outcomeOf }) =>
        Promise.all([0, 1, 2].map(() => outcomeOf(connection.openStream()))),
      );
      goesOn = (await terminateAt(step, accept, { handle: connection.share(), seen, from })) || from < 3;
      connection.onStream((stream) => stream.end());
      expect((await outcomes).flat()).toEqual([0, 1, 2].map((index) => (index < seen[0] ? 'ERR_RESET' : undefined)));
      await connection.close();
      seenCounts.add(seen[0]);
      if (seen[0] > from) [from, step] = [from + 1, 0];
    }
    expect(seenCounts).toEqual(new Set([0, 1, 2, 3]));
  });
});
