import { addon, checked } from '../native/addon.js';

export function createSharedFile(byteLength: number): number {
  return checked(addon.createSharedFile(byteLength), `create ${byteLength} bytes of shared memory`);
}

/** Maps some parts of a file, all or none. */
export function mapParts(file: number, parts: readonly (readonly [offset: number, length: number])[]): number[] {
  const mappings: number[] = [];
  try {
    for (const [offset, length] of parts) mappings.push(checked(addon.map(file, offset, length), 'map shared memory'));
    return mappings;
  } catch (error) {
    unmapAll(mappings);
    throw error;
  }
}

export function unmapAll(mappings: readonly number[]): void {
  for (const mapping of mappings) addon.unmap(mapping);
}
