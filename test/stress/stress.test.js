// @module-tag slow
import { expect, test } from 'vitest';
import { runStress } from '../support/peer.js';
import { SEEDED } from '../support/seed.js';

test('a short stress run passes', async () => {
  expect(await runStress('--seconds', '6', '--seed', String(SEEDED.seed))).toMatch(
    /^Publishers sent \d{3,} messages.*\nPassed: \d{4,} operations/m,
  );
});
