import { configDefaults, defineConfig } from 'vitest/config';
import { NODE, nodeFlagsFor } from './test/support/addon.js';

// vitest forks its workers with this.
process.execPath = NODE;

/** How many QEMU guests run at a time. */
const GUESTS = Number(process.env.GUESTS ?? 2);

const common = {
  execArgv: nodeFlagsFor('own'),
  testTimeout: 60_000,
  hookTimeout: 60_000,
  tags: [
    { name: 'slow', description: 'Takes seconds, so npm test leaves it to test:long.' },
    { name: 'huge', description: 'Needs hundreds of MiB or a million steps.' },
    { name: 'thorough', description: 'A slow lab test that .ci/run leaves to a named command.' },
    { name: 'guest', description: 'Boots a QEMU guest.' },
    { name: 'spawns', description: 'Starts processes of its own.' },
  ],
  // Node itself loads the build, as it does for users and for the workers.
  server: { deps: { external: [/\/dist\//] } },
};

export default defineConfig({
  test: {
    maxWorkers: 2,
    projects: [
      {
        test: {
          ...common,
          name: 'suite',
          include: ['test/**/*.test.js'],
          exclude: [...configDefaults.exclude, 'test/lab', 'test/guest'],
        },
      },
      { test: { ...common, name: 'guest', testTimeout: 240_000, include: ['test/guest/*.test.js'] } },
      {
        test: {
          ...common,
          name: 'lab',
          maxConcurrency: GUESTS,
          fileParallelism: false,
          include: ['test/lab/*.test.js'],
        },
      },
    ],
  },
});
