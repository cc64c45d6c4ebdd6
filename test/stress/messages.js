// The seeded choices of a stress run, and its messages, which say whose they are and can be checked on their own.
import { isPattern, pattern } from '../support/tools.js';

const HEAD_BYTES = 12;

/** Returns a function that gives integers below its argument. */
export function seeded(seed) {
  let state = Math.imul(seed, 0x9e3779b1) | 1;
  return (bound) => {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    return (state >>> 0) % bound;
  };
}

/** Mostly small, sometimes up to `largest`. */
export function pickSize(random, largest) {
  const draw = random(4000);
  return random(draw === 0 ? largest : draw < 20 ? 100_000 : draw < 400 ? 3000 : 100);
}

const bodies = pattern(2 ** 16 + 2 ** 21);
export const MAX_BYTES = 2 ** 21;
export const bodyOf = (size, seed) => bodies.subarray(seed % 65_521, (seed % 65_521) + size);

export function encode(job, index, size) {
  return [Uint32Array.of(job, index, size), bodyOf(size, job + index)];
}

/** Throws unless the message is whole. */
export function decode(message) {
  const [job, index, size] = new Uint32Array(message.buffer, message.byteOffset, HEAD_BYTES / 4);
  if (!isPattern(message.subarray(HEAD_BYTES), size, job + index))
    throw new Error(`Message ${job}.${index} is damaged.`);
  return { job, index };
}
