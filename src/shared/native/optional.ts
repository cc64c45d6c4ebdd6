import { createRequire } from 'node:module';
import { messageOf, ShardwireError } from '../base/errors.js';

/** Loads an addon that is built only where its library's headers are. */
export function loadOptionalAddon(name: string, library: string, debianPackage: string): unknown {
  try {
    return createRequire(import.meta.url)(`../../../build/Release/${name}.node`);
  } catch (cause) {
    const message =
      (cause as NodeJS.ErrnoException).code === 'MODULE_NOT_FOUND'
        ? `shardwire was built without ${library}: install ${debianPackage}, then run "npm rebuild shardwire"`
        : `${library} cannot be loaded: ${messageOf(cause).split('\n')[0]}`;
    throw new ShardwireError('ERR_UNSUPPORTED', message, { cause });
  }
}
