// How an engine without the addon tells its user so.
import { ShardwireError } from '../shared/base/errors.js';
import { missingAddon, needsAddon } from '../shared/native/addon.js';
import type { Settings } from './settings.js';

let hasWarned = false;

/** Throws if none of the devices can run on node:net. On Linux, where the addon is expected, it warns once. */
export function admitFallback({ devices }: Settings): void {
  if (!devices.some(({ device }) => device.takesSocket)) {
    const { code, message } = needsAddon(devices[0].label);
    throw new ShardwireError(code, `${message} Add tcp to the engine's "devices".`);
  }
  if (hasWarned || process.platform !== 'linux') return;
  hasWarned = true;
  process.emitWarning(`shardwire has only tcp on node:net, which is slower. It lacks its addon: ${missingAddon}.`, {
    code: 'SHARDWIRE_NO_ADDON',
  });
}
