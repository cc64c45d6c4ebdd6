const assert = require('node:assert/strict');
const required = require('shardwire');
const greet = require('./greet.cjs');

import('shardwire').then(async (imported) => {
  assert.deepEqual(Object.keys(imported).sort(), Object.keys(required).sort());
  for (const [one, other] of [
    [imported, required],
    [required, imported],
  ]) {
    assert.equal(await greet(one.createEngine), 'hello over shm');
    await assert.rejects(one.createEngine({ rails: 0 }), other.ShardwireError);
  }
});
