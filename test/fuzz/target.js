// Runs one target, in a process of its own, and reports to main.js after each batch of cases.
import { randomFrom } from '../shared/link/reliable/network.js';
import * as connections from './connections.js';
import * as services from './services.js';

const BATCH_MS = 2000;

const { name, seed, seconds, cases } = JSON.parse(process.argv[2]);
const target = await { ...connections, ...services }[name]();
const outcomes = {};
let attempts = 0;
/** Of the cases in which something was damaged. */
let count = 0;
process.on('disconnect', () => process.exit());

const end = performance.now() + 1000 * seconds;
const isOver = () => (cases ? attempts >= cases : performance.now() > end);
while (!isOver()) {
  const batchEnd = performance.now() + BATCH_MS;
  const runCases = async () => {
    while (performance.now() < batchEnd && !isOver()) {
      const outcome = await target.run(randomFrom(seed + 0x1234_567 * ++attempts));
      if (outcome === undefined) continue;
      count++;
      outcomes[outcome] = (outcomes[outcome] ?? 0) + 1;
    }
  };
  await Promise.all(Array.from({ length: target.atOnce }, runCases));
  await target.check();
  globalThis.gc();
  await new Promise((resolve) => process.send({ count, outcomes, residentBytes: process.memoryUsage.rss() }, resolve));
}
process.exit();
