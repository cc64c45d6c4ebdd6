// PMI-1 is lines of `name=value` words, the first of which is `cmd`. A value holds no space.
import { ShardwireError } from '../base/errors.js';

/** Launchers allow a value 1,024 characters. */
const MAX_LINE_LENGTH = 4096;

export type PmiFields = Record<string, string | number>;

export function writePmiLine(command: string, fields: PmiFields): string {
  const words = Object.entries({ cmd: command, ...fields }).map(([name, value]) => `${name}=${value}`);
  return `${words.join(' ')}\n`;
}

/** Returns the first line's fields and what follows it, or undefined if the line is not all there. */
export function readPmiLine(text: string): { fields: Map<string, string>; rest: string } | undefined {
  const end = text.indexOf('\n');
  if ((end < 0 ? text.length : end) > MAX_LINE_LENGTH) throw pmiError(`a line has over ${MAX_LINE_LENGTH} characters`);
  if (end < 0) return undefined;
  const fields = new Map<string, string>();
  for (const word of text.slice(0, end).split(' ')) {
    const equals = word.indexOf('=');
    if (equals > 0) fields.set(word.slice(0, equals), word.slice(equals + 1));
  }
  return { fields, rest: text.slice(end + 1) };
}

export function pmiError(what: string): ShardwireError {
  return new ShardwireError('ERR_PROTOCOL', `Cannot join through the launcher's PMI: ${what}.`);
}
