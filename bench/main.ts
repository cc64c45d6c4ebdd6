// `npm run bench`. With `-- --help` it lists the suites and filters.
import { writeFileSync } from 'node:fs';
import { compareCollectives } from './collectives/compare.js';
import { compareOneSided } from './one-sided/compare.js';
import { options, type SuiteName } from './options.js';
import { comparePublishing } from './publish/compare.js';
import { record } from './record.js';
import { compareRequests } from './requests/compare.js';
import { measureCrowds } from './suites/crowd.js';
import { compareEncrypted } from './suites/encrypted.js';
import { measureFootprint } from './suites/footprint.js';
import { compareBetweenHosts } from './suites/hosts.js';
import { compareBuilds, compareLoads } from './suites/loads.js';
import { comparePaths } from './suites/paths.js';
import { compareWithPeers } from './suites/peers.js';
import { compareRails } from './suites/rails.js';
import { compareThreads } from './suites/threads.js';
import {
  compareConnections,
  compareModes,
  compareOnOneCore,
  compareSizes,
  compareWithoutAddon,
} from './suites/variations.js';

const { rounds, ms } = options;

// By way of 'exit', which takes the namespaces down.
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => process.exit(1));

const onEachDevice = (suite: (device: string) => Promise<void>) => async () => {
  for (const device of options.device) await suite(device);
};

const SUITES: Record<SuiteName, () => Promise<void>> = {
  peers: onEachDevice(compareWithPeers),
  modes: onEachDevice(compareModes),
  sizes: onEachDevice(compareSizes),
  encrypted: compareEncrypted,
  'no-addon': compareWithoutAddon,
  requests: onEachDevice(compareRequests),
  publish: onEachDevice(comparePublishing),
  collectives: compareCollectives,
  threads: onEachDevice(compareThreads),
  loads: onEachDevice(compareLoads),
  builds: onEachDevice(compareBuilds),
  connections: onEachDevice(compareConnections),
  'one-core': onEachDevice(compareOnOneCore),
  'one-sided': onEachDevice(compareOneSided),
  footprint: onEachDevice(measureFootprint),
  crowd: () => measureCrowds(rounds, ms),
  hosts: () => compareBetweenHosts(rounds, ms),
  rails: () => compareRails(rounds, ms),
  paths: () => comparePaths(rounds, ms),
};

console.log(
  `${record.machine}\nMedians of ${rounds} interleaved rounds of ${ms} ms, with their range. Only rows that say so are encrypted.`,
);
for (const suite of options.suite) {
  await SUITES[suite]();
  if (options.json) writeFileSync(options.json, `${JSON.stringify({ ...record, rounds, durationMs: ms })}\n`);
}
