// Joins the compiled modules into one file for each entry. Every thread loads the library anew, and Node takes several
// times as long over a few hundred files as over one. Rollup leaves a `const` a `const`, which V8 folds into hot code.
import { chmodSync, writeFileSync } from 'node:fs';
import { isStale } from './steps.js';

const ENTRIES = {
  index: 'dist/main/index.js',
  'shard-worker': 'dist/workers/shard-worker.js',
  cli: 'dist/main/cli/main.js',
};

for (const [name, input] of Object.entries(ENTRIES)) {
  const file = `dist/bundle/${name}.js`;
  if (!isStale(file, ['dist/source.tsbuildinfo'])) continue;
  const { rollup } = await import('rollup');
  const bundle = await rollup({ input, external: (id) => !/^[./]/.test(id) && id !== input, treeshake: false });
  await bundle.write({ file });
}
chmodSync('dist/bundle/cli.js', 0o755);
// One copy serves `import` and `require` alike, so engines share their thread's loop and errors their class.
writeFileSync(
  'dist/bundle/index.cjs',
  `try {
  module.exports = require('./index.js');
} catch (error) {
  if (error.code !== 'ERR_REQUIRE_ESM') throw error;
  const problem = 'shardwire needs Node 20.19, 22.12 or later, with require() of ES modules on, and this is ';
  throw Object.assign(new Error(problem + process.version + '.'), { code: 'ERR_UNSUPPORTED' });
}
`,
);
