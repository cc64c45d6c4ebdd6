// Joins the compiled modules into one file for each entry. Every thread loads the library anew, and Node takes several
// times as long over a few hundred files as over one. Rollup leaves a `const` a `const`, which V8 folds into hot code.
import { chmodSync, writeFileSync } from 'node:fs';
import { isAbsolute } from 'node:path';
import { isStale } from './steps.js';

const ENTRIES = {
  'index.cjs': 'dist/main/index.js',
  'shard-worker.js': 'dist/workers/shard-worker.js',
  'cli.js': 'dist/main/cli/main.js',
};

/** Rollup's own stand-in for `import.meta.url` takes a test runner's jsdom for a browser. */
const ownPath = { name: 'own-path', resolveImportMeta: (_, { format }) => (format === 'cjs' ? '__filename' : null) };

for (const [name, input] of Object.entries(ENTRIES)) {
  const file = `dist/bundle/${name}`;
  if (!isStale(file, ['dist/source.tsbuildinfo', 'scripts/bundle.js'])) continue;
  const { rollup } = await import('rollup');
  const external = (id) => !id.startsWith('.') && !isAbsolute(id) && id !== input;
  const bundle = await rollup({ input, external, treeshake: false, plugins: [ownPath] });
  const isLibrary = name.endsWith('.cjs');
  const { output } = await bundle.write({ file, format: isLibrary ? 'cjs' : 'es' });
  if (isLibrary) writeFileSync('dist/bundle/index.js', wrapperOf(output[0].exports));
}
chmodSync('dist/bundle/cli.js', 0o755);

/**
 * One copy serves `import` and `require` alike, so engines share their thread's loop and errors their class. An `import`
 * of it would have Node scan all of it for its exports. It goes by the package's name, since a bundler may move this file.
 * @param {string[]} names
 */
function wrapperOf(names) {
  return `import { createRequire } from 'node:module';

function load() {
  try {
    return createRequire(import.meta.url)('shardwire');
  } catch (cause) {
    if (!['MODULE_NOT_FOUND', 'ERR_INVALID_ARG_VALUE'].includes(cause.code)) throw cause;
    const problem = 'Cannot find shardwire\\'s own files. If the program is bundled, mark "shardwire" as external.';
    throw Object.assign(new Error(problem, { cause }), { code: 'ERR_UNSUPPORTED' });
  }
}

export const { ${names.join(', ')} } = load();
`;
}
