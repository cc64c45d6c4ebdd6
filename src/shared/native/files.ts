import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';

/** The path of one of the package's own files, whether this module runs by itself or from the package's bundle. */
export function packageFile(path: string): string {
  return join(dirname(createRequire(import.meta.url).resolve('shardwire/package.json')), path);
}

export function requireAddon(name: string): unknown {
  const path = packageFile(`build/Release/${name}.node`);
  return createRequire(path)(path);
}
