import { createReadStream } from 'node:fs';
import { TextDecoder } from 'node:util';
import { messageOf, ShardwireError } from '../../shared/base/errors.js';

const MAX_LINE_LENGTH = 4096;

/** What is wrong with a line. `readLines` adds where that is. */
export class BadLine extends Error {}

/** Calls `take` for each line that holds more than a comment, and lets the event loop run between chunks. */
export async function readLines(
  option: string,
  file: string,
  take: (line: string, number: number) => void,
): Promise<void> {
  let number = 0;
  const takeLine = (line: string): void => {
    number++;
    if (line.length > MAX_LINE_LENGTH) throw new BadLine(`it is longer than ${MAX_LINE_LENGTH} characters`);
    const content = line.split('#', 1)[0].trim();
    if (content) take(content, number);
  };
  try {
    let decoder: TextDecoder | undefined;
    let rest = '';
    for await (const piece of createReadStream(file) as AsyncIterable<Buffer>) {
      decoder ??= new TextDecoder(encodingOf(piece));
      // A carriage return at the end may be half of a line break.
      const lines = (rest + decoder.decode(piece, { stream: true })).split(/\r\n|\n|\r(?!$)/);
      rest = lines.pop() ?? '';
      for (const line of lines) takeLine(line);
      if (rest.length > MAX_LINE_LENGTH) break;
    }
    takeLine(rest);
  } catch (cause) {
    const problem = cause instanceof BadLine ? `${file}:${number}: ${cause.message}` : `${file}: ${messageOf(cause)}`;
    throw new ShardwireError('ERR_INVALID_ARGUMENT', `Cannot read the ${option} ${problem}.`, { cause });
  }
}

export function quoted(text: string): string {
  return JSON.stringify(text.length > 60 ? `${text.slice(0, 60)}...` : text);
}

function encodingOf([first, second]: Buffer): string {
  if (first === 0xff && second === 0xfe) return 'utf-16le';
  return first === 0xfe && second === 0xff ? 'utf-16be' : 'utf-8';
}
