// What test code needs on both sides of a connection.
import { setTimeout as sleep } from 'node:timers/promises';

export { sleep };
export const KiB = 1024;
export const MiB = 1024 * KiB;

/** A prime, so that a piece that is moved by any round amount shows. */
const PERIOD = 65_521;
const noise = Buffer.alloc(2 * PERIOD).map((_, at) => Math.imul((at % PERIOD) + 1, 0x9e3779b1) >>> 24);
const periodOf = (seed) => noise.subarray(seed % PERIOD, (seed % PERIOD) + PERIOD);

export function pattern(length, seed = 0) {
  return Buffer.allocUnsafeSlow(length).fill(periodOf(seed).subarray(0, Math.max(length, 1)));
}

export function isPattern(message, length, seed = 0) {
  if (message.length !== length) return false;
  for (let at = 0; at < length; at += PERIOD) {
    const piece = message.subarray(at, at + PERIOD);
    if (Buffer.compare(piece, periodOf(seed).subarray(0, piece.length)) !== 0) return false;
  }
  return true;
}

/** Holds up this thread's event loop. */
export function block(ms) {
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
}

export async function until(condition) {
  while (!(await condition())) await sleep(5);
}

export async function collect(stream) {
  const messages = [];
  for await (const message of stream) messages.push(message);
  return messages;
}

/** Reads a stream to its end. Gives its messages as text, and then the code of its error, or undefined. */
export async function outcomeOf(stream) {
  const texts = [];
  try {
    for await (const message of stream) texts.push(message.toString('utf8', 0, 16));
    return [...texts, undefined];
  } catch ({ code }) {
    return [...texts, code];
  }
}

export async function first(stream) {
  for await (const message of stream) return message;
  return undefined;
}

/** Reads a stream to its end, and counts the messages up to the first that is not `pattern(length, index)`. */
export async function countPatterns(stream, length) {
  let count = 0;
  let good = true;
  stream.onView((view) => {
    good &&= isPattern(view, length, count);
    if (good) count++;
  });
  await stream.ended;
  return count;
}

export function echo(stream) {
  stream.onMessage((message) => stream.send(message));
  stream.ended.then(() => stream.end());
}

/** Sends `pattern(length, index)` until the stream has had no room for a while. Returns how many it sent. */
export async function sendUntilStalled(stream, length) {
  for (let count = 1; ; count++) {
    if (stream.send(pattern(length, count - 1))) continue;
    try {
      await stream.drain({ timeoutMs: 300 });
    } catch (error) {
      if (error.code === 'ERR_TIMEOUT') return count;
      throw error;
    }
  }
}
