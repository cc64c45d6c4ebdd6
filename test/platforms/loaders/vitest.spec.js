/* global test, expect */
import { createEngine } from 'shardwire';
import greet from './greet.cjs';

test('it passes a message', async () => {
  expect(await greet(createEngine)).toBe('hello over shm');
});
