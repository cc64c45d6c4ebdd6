import { once } from 'node:events';
import { existsSync, writeFileSync } from 'node:fs';
import { Worker } from 'node:worker_threads';
import { describe, expect, onTestFinished, test } from 'vitest';
import { lacksAddon } from '../support/addon.js';
import {
  ifEmulated,
  scaled,
  listenOptionsFor,
  OWN_HOST,
  SETUPS,
  sharePair,
  signalFile,
  startEngine,
  startPeer,
  withCode,
  withoutShared,
} from '../support/peer.js';
import { startThread } from '../support/thread.js';
import { first, isPattern, KiB, MiB, pattern, until } from '../support/tools.js';

/** The peer allocates `state.region`, fills it with a pattern, and exposes it as `state.exposure`. */
function expose(peer, byteLength, access = 'readwrite') {
  return peer.run(
    ({ engine, connection, state, pattern }, [byteLength, access]) => {
      state.region = engine.allocate(byteLength);
      state.region.bytes.set(pattern(byteLength));
      state.exposure = connection.expose(state.region, access);
      return state.exposure.key;
    },
    [byteLength, access],
  );
}

const isUntouched = (peer) =>
  peer.run(({ state, isPattern }) => isPattern(state.region.bytes, state.region.bytes.length));
const DENIED = withCode('ERR_ACCESS');

describe.skipIf(lacksAddon()).each(SETUPS)('regions over $device, $way', (setup) => {
  const connect = sharePair(setup);

  test('puts and gets of any size and place move exactly their bytes', async () => {
    const { peer, connection } = await connect();
    const model = pattern(12 * MiB + 3);
    const remote = await connection.openRegion(await expose(peer, model.length));
    expect(remote.byteLength).toBe(model.length);
    const sizes = [0, 1, 7, 8, 9, 2047, 2161, 64 * KiB + 113, MiB, MiB + 64, MiB + 65, 4 * MiB + 1, 9 * MiB];
    for (const [seed, size] of sizes.entries()) {
      for (const offset of [0, 8, 1001, model.length - size].slice(ifEmulated(3, 0))) {
        const data = pattern(size + 1, seed + offset).subarray(1);
        model.set(data, offset);
        await remote.put(offset, data);
        const from = Math.max(offset - 1, 0);
        const into = Buffer.alloc(size + 2, 0xee);
        await remote.get(from, new DataView(into.buffer, into.byteOffset + 1, size));
        expect(into.equals(Buffer.concat([Buffer.of(0xee), model.subarray(from, from + size), Buffer.of(0xee)]))).toBe(
          true,
        );
      }
    }
    expect(model.equals(await peer.run(({ state }) => Buffer.from(state.region.bytes)))).toBe(true);
  });

  test('atomics give the earlier value, and wrap at 64 bits', async () => {
    const { peer, connection } = await connect();
    const remote = await connection.openRegion(await expose(peer, 64));
    await remote.put(56, BigUint64Array.of(2n ** 64n - 2n));
    expect(await remote.fetchAdd(56, 5n)).toBe(2n ** 64n - 2n);
    expect(await remote.fetchAdd(56, -1n)).toBe(3n);
    expect(await remote.compareSwap(56, 9n, 1n)).toBe(2n);
    expect(await remote.compareSwap(56, 2n, 2n ** 63n)).toBe(2n);
    expect(await peer.run(({ state }) => [...state.region.bytes.subarray(56)])).toEqual([0, 0, 0, 0, 0, 0, 0, 0x80]);
  });

  test(
    "several processes, the owner and a thread of the owner's add to one word, and the sum is exact",
    { tags: 'spawns' },
    async () => {
      const engine = await startEngine(setup.options);
      const region = engine.allocate(8);
      const { address } = await engine.listen(listenOptionsFor(OWN_HOST), (connection) =>
        connection.stream().send(connection.expose(region, 'readwrite').key),
      );
      const add = async ({ createEngine, first }, { options, address }) => {
        const connection = await (await createEngine(options)).connect(address);
        const remote = await connection.openRegion(await first(connection.stream()));
        const earlier = [];
        for (let round = 0; round < 50; round++) {
          earlier.push(...(await Promise.all(Array.from({ length: 200 }, () => remote.fetchAdd(0, 1n)))));
        }
        await connection.close();
        return earlier;
      };
      const thread = new Worker(
        `import('shardwire').then(({ attach }) => {
        const word = new BigUint64Array(attach(require('node:worker_threads').workerData).bytes.buffer);
        while (Atomics.load(word, 0) < 1000n);
        for (let count = 0; count < 200000; count++) Atomics.add(word, 0, 1n);
      })`,
        { eval: true, workerData: region.share() },
      );
      const word = new BigUint64Array(region.bytes.buffer);
      let own = 0n;
      const adding = setInterval(() => {
        for (let count = 0; count < 100; count++, own++) Atomics.add(word, 0, 1n);
      });
      const peers = [1, 2].map(() => startPeer().run(add, { options: withoutShared(setup.options), address }));
      const [, ...seen] = await Promise.all([once(thread, 'exit'), ...peers]).finally(() => clearInterval(adding));
      expect(word[0]).toBe(own + 220_000n);
      expect(new Set(seen.flat()).size).toBe(20_000);
    },
  );

  /** This side owns a word, on which a thread runs `step` until `stop` is called. That resolves with its `state`. */
  async function contestedWord(step) {
    const { peer, engine, connection } = await connect();
    const region = engine.allocate(8);
    const stopped = new Int32Array(new SharedArrayBuffer(4));
    const { worker, result } = startThread(
      ({ attach, parentPort }, [handle, stopped, source]) => {
        const word = new BigUint64Array(attach(handle).bytes.buffer);
        const step = (0, eval)(source);
        const state = { count: 0n };
        parentPort.postMessage('running');
        while (Atomics.load(stopped, 0) === 0) step(word, state);
        return state;
      },
      [region.share(), stopped, String(step)],
    );
    onTestFinished(() => worker.terminate());
    await once(worker, 'message');
    const stop = () => (Atomics.store(stopped, 0, 1), result);
    return { peer, region, key: connection.expose(region, 'readwrite').key, stop };
  }

  test('a put or get of one aligned word does not tear', { tags: 'spawns' }, async () => {
    // Every value that either side writes has eight equal bytes.
    const { peer, key, stop } = await contestedWord((word, state) => {
      const earlier = Atomics.exchange(word, 0, (state.count++ % 256n) * 0x0101010101010101n);
      if (earlier % 0x0101010101010101n !== 0n) state.torn = earlier;
    });
    const torn = await peer.run(
      async ({ connection }, [key, rounds]) => {
        const remote = await connection.openRegion(key);
        const torn = [];
        // The caller's own bytes are not aligned.
        const bytes = Buffer.alloc(9).subarray(1);
        for (let round = 0; round < rounds; round++) {
          await remote.put(0, bytes.fill(round));
          await remote.get(0, bytes);
          if (new Set(bytes).size > 1) torn.push(bytes.toString('hex'));
        }
        return torn;
      },
      [key, setup.device === 'shm' ? 20_000 : 100],
    );
    expect([torn, (await stop()).torn]).toEqual([[], undefined]);
  });

  test("compareSwap is atomic against the owner's Atomics", { tags: 'spawns' }, async () => {
    // It leaves the word as it was, so that swaps succeed, and one that overwrote either half would show.
    const { peer, region, key, stop } = await contestedWord((word) => {
      Atomics.add(word, 0, 2n ** 32n);
      Atomics.sub(word, 0, 2n ** 32n);
    });
    const swaps = await peer.run(
      async ({ connection }, [key, rounds]) => {
        const remote = await connection.openRegion(key);
        let swaps = 0n;
        for (let round = 0, seen = 0n; round < rounds; round++) {
          const earlier = await remote.compareSwap(0, seen, seen + 1n);
          if (earlier === seen) swaps++;
          seen = earlier === seen ? seen + 1n : earlier;
        }
        return swaps;
      },
      [key, setup.device === 'shm' ? 20_000 : 100],
    );
    await stop();
    expect(swaps).toBeGreaterThan(0n);
    expect(new BigUint64Array(region.bytes.buffer)[0]).toBe(swaps);
  });

  test("opening and operations complete while the owner's event loop is blocked", async () => {
    const { peer, connection } = await connect();
    const size = ifEmulated(2, 20) * MiB;
    const key = await expose(peer, size);
    const file = signalFile();
    const blocked = peer.run(async ({ connection, load, block }, file) => {
      const { existsSync } = await load('node:fs');
      connection.stream().send('blocking');
      while (!existsSync(file)) block(5);
    }, file);
    await first(connection.stream());
    const remote = await connection.openRegion(key);
    const into = Buffer.alloc(size);
    await remote.put(0, pattern(size, 3));
    await remote.get(0, into);
    expect(isPattern(into, size, 3)).toBe(true);
    // More than the inbox holds, so that none of them may go through it.
    const earlier = await Promise.all(Array.from({ length: scaled(10_000) }, () => remote.fetchAdd(0, 1n)));
    expect(new Set(earlier).size).toBe(scaled(10_000));
    expect(existsSync(file)).toBe(false);
    writeFileSync(file, '');
    await blocked;
  });

  test("a forged key, or another connection's, opens nothing", async () => {
    const { peer, engine, connection } = await connect();
    const key = await expose(peer, 100);
    const forgeries = [...key.keys()].map((index) => key.map((byte, at) => (at === index ? byte ^ 0x81 : byte)));
    for (const forged of [...forgeries, key.subarray(1), new Uint8Array(0), new Uint8Array(24)]) {
      await expect(connection.openRegion(forged)).rejects.toEqual(DENIED);
    }
    const other = await engine.connect(peer.address);
    await expect(other.openRegion(key)).rejects.toEqual(DENIED);
    await other.close();
    expect(await connection.openRegion(key)).toHaveProperty('byteLength', 100);
  });

  test('a range past the end, or a write to a read-only region, changes no byte', async () => {
    const { peer, connection } = await connect();
    const writable = await connection.openRegion(await expose(peer, 100));
    const past = [
      writable.put(93, Buffer.alloc(8)),
      writable.put(101, Buffer.alloc(0)),
      writable.get(0, Buffer.alloc(101)),
      writable.fetchAdd(96, 1n),
    ];
    expect((await Promise.allSettled(past)).map(({ reason }) => reason)).toEqual(past.map(() => DENIED));
    expect(await isUntouched(peer)).toBe(true);

    const readable = await connection.openRegion(await expose(peer, 100, 'read'));
    const writes = [
      readable.put(0, Buffer.alloc(3)),
      readable.put(0, Buffer.alloc(8)),
      readable.fetchAdd(0, 1n),
      readable.compareSwap(0, 0n, 1n),
    ];
    expect((await Promise.allSettled(writes)).map(({ reason }) => reason)).toEqual(writes.map(() => DENIED));
    const into = Buffer.alloc(100);
    await readable.get(0, into);
    expect([isPattern(into, 100), await isUntouched(peer)]).toEqual([true, true]);
  });

  test('a revoked key stays dead, also when the region is exposed again', async () => {
    const { peer, connection } = await connect();
    const key = await expose(peer, 3 * MiB);
    const remote = await connection.openRegion(key);
    const newKey = await peer.run(async ({ state, connection }) => {
      await Promise.all([state.exposure.revoke(), state.exposure.revoke()]);
      return connection.expose(state.region, 'readwrite').key;
    });
    const attempts = [
      connection.openRegion(key),
      remote.put(0, Buffer.alloc(3 * MiB)),
      remote.get(0, Buffer.alloc(9)),
      remote.fetchAdd(0, 1n),
    ];
    expect((await Promise.allSettled(attempts)).map(({ reason }) => reason)).toEqual(attempts.map(() => DENIED));
    expect(await isUntouched(peer)).toBe(true);
    await (await connection.openRegion(newKey)).put(0, Buffer.of(1));
  });

  // A hub begins a put only once it has all of it, and then needs its thread no more. A mapped region needs no hub.
  const canFreeze = !setup.options.shared || setup.device === 'shm';
  const cutsOff = test.runIf(canFreeze);

  /** This side owns a region, and the peer is in the middle of a put that fills it with ones: frozen, if it can be. */
  async function putInFlight() {
    const { peer, engine, connection } = await connect();
    const region = engine.allocate(ifEmulated(12, 40) * MiB);
    const exposure = connection.expose(region, 'readwrite');
    const file = signalFile();
    if (!canFreeze) writeFileSync(file, '');
    const outcome = peer.run(
      async ({ connection, load, block }, [key, file, size]) => {
        const { existsSync } = await load('node:fs');
        const put = (await connection.openRegion(key)).put(0, Buffer.alloc(size, 1));
        while (!existsSync(file)) block(5);
        return put.then(
          () => 'done',
          (error) => error.code,
        );
      },
      [exposure.key, file, region.bytes.length],
    );
    await until(() => region.bytes[0] === 1);
    return { connection, region, exposure, outcome, thaw: () => writeFileSync(file, '') };
  }

  test('revoke waits for a put in flight', async () => {
    const { region, exposure, outcome, thaw } = await putInFlight();
    const revoked = exposure.revoke();
    setTimeout(thaw, 50);
    await revoked;
    expect([region.bytes.includes(0), await outcome]).toEqual([false, 'done']);
    await region.free();
  });

  cutsOff('free cuts off a put at its deadline, and a kept view is harmless', async () => {
    const { connection, region, outcome, thaw } = await putInFlight();
    await expect(region.free({ timeoutMs: 50 })).rejects.toEqual(withCode('ERR_TIMEOUT'));
    thaw();
    expect(await outcome).toBe('ERR_ACCESS');
    expect(region.bytes.fill(7, -10).includes(1)).toBe(false);
    expect(() => connection.expose(region, 'read')).toThrow(withCode('ERR_CLOSED', /freed/));
    await connection.close();
  });

  test('destroying the connection under a put ends its exposures', async () => {
    const { connection, region, outcome, thaw } = await putInFlight();
    connection.destroy();
    await connection.closed;
    await region.free({ timeoutMs: 0 });
    thaw();
    expect(await outcome).toMatch(
      setup.options.shared ? /^(ERR_ACCESS|ERR_PEER_LOST|done)$/ : /^ERR_(ACCESS|PEER_LOST)$/,
    );
  });

  cutsOff('after revoke has cut off a put, no more of it lands', async () => {
    const { region, exposure, outcome, thaw } = await putInFlight();
    await expect(exposure.revoke({ timeoutMs: 50 })).rejects.toEqual(withCode('ERR_TIMEOUT'));
    region.bytes.fill(0);
    thaw();
    expect([await outcome, region.bytes.includes(1)]).toEqual(['ERR_ACCESS', false]);
  });

  test('free waits for a get in flight', async () => {
    const { peer, connection } = await connect();
    const size = ifEmulated(12, 60) * MiB;
    const remote = await connection.openRegion(await expose(peer, size));
    const into = Buffer.alloc(size);
    const get = remote.get(0, into);
    await connection.stream().flush();
    await Promise.all([peer.run(({ state }) => state.region.free()), get]);
    expect(isPattern(into, size)).toBe(true);
  });

  test('a close waits for operations, and refuses new ones', async () => {
    const { peer, connection } = await connect();
    const key = await expose(peer, 30 * MiB);
    const remote = await connection.openRegion(key);
    const into = Buffer.alloc(15 * MiB);
    await Promise.all([remote.get(0, into), remote.put(15 * MiB, pattern(15 * MiB, 9)), connection.close()]);
    expect(isPattern(into, 15 * MiB)).toBe(true);
    expect(
      await peer.run(({ state, isPattern }) => isPattern(state.region.bytes.subarray(15 * 2 ** 20), 15 * 2 ** 20, 9)),
    ).toBe(true);
    await expect(remote.get(0, into)).rejects.toEqual(withCode('ERR_CLOSED'));
    await expect(connection.openRegion(key)).rejects.toEqual(withCode('ERR_CLOSED'));
  });

  test('an aborted transfer lets go of its buffer, and the region stays usable', async () => {
    const { peer, connection } = await connect();
    const remote = await connection.openRegion(await expose(peer, 30 * MiB));
    const buffer = Buffer.alloc(30 * MiB);
    for (const method of ['put', 'get']) {
      const controller = new AbortController();
      const transfer = remote[method](0, buffer, { signal: controller.signal });
      controller.abort();
      await expect(transfer).rejects.toHaveProperty('name', 'AbortError');
      buffer.fill(0xee);
      await remote.fetchAdd(0, 0n);
      expect(buffer.equals(Buffer.alloc(buffer.length, 0xee))).toBe(true);
    }
    await peer.run(({ state }) => state.exposure.revoke());
    remote[Symbol.dispose]();
    await expect(remote.fetchAdd(0, 0n)).rejects.toEqual(withCode('ERR_CLOSED', /disposed/));
  });
});
