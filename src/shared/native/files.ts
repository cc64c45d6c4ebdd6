import { createRequire } from 'node:module';
import { dirname, join } from 'node:path';

/** The path of one of the package's own files, whether this module runs by itself or from the package's bundle. */
export function packageFile(path: string): string {
  return join(dirname(createRequire(import.meta.url).resolve('shardwire/package.json')), path);
}

/** Out of a bundler's sight, for what finds files beside itself and would break if it were moved. */
export function requireInPlace(name: string): unknown {
  return createRequire(packageFile('package.json'))(name);
}

/** The one in that folder of the package that was built on this host, else the prebuilt one. */
export function loadAddon(folder: string): unknown {
  return (requireInPlace('node-gyp-build') as (folder: string) => unknown)(packageFile(folder));
}
