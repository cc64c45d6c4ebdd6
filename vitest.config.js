import { configDefaults, defineConfig } from 'vitest/config';

const common = {
  testTimeout: 60_000,
  hookTimeout: 60_000,
  tags: [
    { name: 'huge', description: 'Needs hundreds of MiB or a million steps.' },
    { name: 'thorough', description: 'Repeats a slow lab test on another device, or at another loss.' },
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
          exclude: [...configDefaults.exclude, 'test/lab', 'test/long', 'test/guest'],
        },
      },
      { test: { ...common, name: 'long', include: ['test/long/*.test.js'] } },
      { test: { ...common, name: 'guest', testTimeout: 240_000, include: ['test/guest/*.test.js'] } },
      { test: { ...common, name: 'lab', maxConcurrency: 2, fileParallelism: false, include: ['test/lab/*.test.js'] } },
    ],
  },
});
