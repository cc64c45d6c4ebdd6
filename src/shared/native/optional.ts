import { messageOf, ShardwireError } from '../base/errors.js';
import { requireAddon } from './files.js';

/** Loads an addon that is built only where its library's headers are. */
export function loadOptionalAddon(name: string, library: string, debianPackage: string): unknown {
  try {
    return requireAddon(name);
  } catch (cause) {
    const message =
      (cause as NodeJS.ErrnoException).code === 'MODULE_NOT_FOUND'
        ? `shardwire was built without ${library}: install ${debianPackage}, then run "npm rebuild shardwire"`
        : `${library} cannot be loaded: ${messageOf(cause).split('\n')[0]}`;
    throw new ShardwireError('ERR_UNSUPPORTED', message, { cause });
  }
}
