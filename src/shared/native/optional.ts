import { messageOf, ShardwireError } from '../base/errors.js';
import { requireAddon } from './addon.js';
import { loadAddon } from './files.js';

/** Loads an addon that needs one of rdma-core's libraries. */
export function loadOptionalAddon(name: string, library: string, debianPackage: string): unknown {
  requireAddon('RDMA');
  try {
    return loadAddon(`native/${name}`);
  } catch (cause) {
    const [reason] = messageOf(cause).split('\n');
    const rebuild = `install ${library}-dev, then run "npm rebuild shardwire"`;
    const message = reason.startsWith(`${library}.so`)
      ? `${library} is not installed: install ${debianPackage} (Fedora, RHEL: ${library})`
      : (cause as NodeJS.ErrnoException).code === 'ERR_DLOPEN_FAILED'
        ? `${library} cannot be loaded (${reason}): ${rebuild}`
        : `shardwire was built without ${library}: ${rebuild}`;
    throw new ShardwireError('ERR_UNSUPPORTED', message, { cause });
  }
}
