/* global test, expect */
const { createEngine, ShardwireError } = require('shardwire');
const greet = require('./greet.cjs');

test('it passes a message', async () => {
  expect(await greet(createEngine)).toBe('hello over shm');
  await expect(createEngine({ rails: 0 })).rejects.toBeInstanceOf(ShardwireError);
});
