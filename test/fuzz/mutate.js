const EDGES = [
  0,
  1,
  7,
  8,
  16,
  127,
  128,
  255,
  4096,
  65_535,
  65_536,
  2 ** 20 + 64,
  2 ** 31 - 1,
  2 ** 31,
  2 ** 32 - 8,
  2 ** 32 - 1,
];
const VALUES = [
  null,
  true,
  -1,
  0,
  0.5,
  2 ** 31,
  2 ** 53,
  1e300,
  '',
  'shm',
  'udp',
  '::1',
  '\0',
  'A'.repeat(6000),
  [],
  [[]],
  {},
];

/** Changes one to three places, and keeps the length. */
export function scribble(random, bytes) {
  for (let count = 1 + random.below(3); count > 0 && bytes.length > 0; count--) {
    // Headers are at the front.
    const at = random.below(Math.min(random.pick(64, 256, Infinity), bytes.length));
    const word = at & ~3;
    const how = random.below(word + 4 <= bytes.length ? 6 : 3);
    if (how === 0) bytes[at] ^= 1 << random.below(8);
    else if (how === 1) bytes[at] = random.below(random.pick(24, 256));
    else if (how === 2) bytes.copyWithin(at & ~7, random.below(bytes.length) & ~7, at + 64);
    else if (how === 3) bytes.writeUInt32LE((bytes.readUInt32LE(word) + random.pick(-8, -1, 1, 8)) >>> 0, word);
    else bytes.writeUInt32LE(random.pick(...EDGES), word);
  }
  return bytes;
}

/** A copy that is scribbled on, cut, or has a part left out or repeated. */
export function mutate(random, bytes) {
  const from = random.below(bytes.length) & random.pick(-1, -8);
  const to = from + random.pick(1, 8, 16, random.below(bytes.length));
  const how = random.below(10);
  if (how === 0) return bytes.subarray(0, from);
  if (how === 1) return Buffer.concat([bytes.subarray(0, from), bytes.subarray(to)]);
  if (how === 2) return Buffer.concat([bytes.subarray(0, to), bytes.subarray(from)]);
  return scribble(random, Buffer.from(bytes));
}

/** Replaces, or leaves out, one value at any depth. */
export function mutateJson(random, value) {
  const keys = typeof value === 'object' && value !== null ? Object.keys(value) : [];
  if (keys.length > 0 && (value.type || random() < 0.7)) {
    const key = random.pick(...keys);
    return Object.assign(structuredClone(value), { [key]: mutateJson(random, value[key]) });
  }
  if (typeof value === 'string' && random() < 0.5) return mutate(random, Buffer.from(value)).toString('latin1');
  return random.pick(undefined, ...VALUES);
}
