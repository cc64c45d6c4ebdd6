import { configDefaults, defineConfig } from 'vitest/config';

const common = {
  testTimeout: 60_000,
  hookTimeout: 60_000,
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
          exclude: [...configDefaults.exclude, 'test/lab', 'test/long'],
        },
      },
      { test: { ...common, name: 'long', include: ['test/long/*.test.js'] } },
      { test: { ...common, name: 'lab', fileParallelism: false, include: ['test/lab/*.test.js'] } },
    ],
  },
});
