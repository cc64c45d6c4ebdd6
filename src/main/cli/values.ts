import { InvalidArgumentError } from 'commander';
import type { Selector } from '../paths/api.js';

export function parseBigInteger(text: string): bigint {
  if (/^(0x[\da-f]+|\d+)$/i.test(text)) return BigInt(text);
  throw new InvalidArgumentError('It takes a whole number, in decimal or as 0x and hex digits.');
}

export function parseInteger(text: string): number {
  return Number(parseBigInteger(text));
}

export function parseSeconds(text: string): number {
  if (/^\d*\.?\d+$/.test(text) && Number(text) > 0 && Number(text) <= 3600) return Number(text);
  throw new InvalidArgumentError('It takes a number above 0, and at most 3600.');
}

/** For an option that may be repeated, and may hold a comma-separated list. */
export function parseList(text: string, earlier: readonly string[] = []): string[] {
  return [...earlier, ...text.split(',').map((item) => item.trim())];
}

export function parseSelector(text: string): Selector {
  if (text === 'best') return text;
  const [, relation, digits] = (/^(>|<|above:|below:)?(\d+(?:\.\d+)?)$/.exec(text) ?? []) as (string | undefined)[];
  if (digits === undefined) throw new InvalidArgumentError('It takes N, above:N, below:N or best.');
  if (relation === undefined) return Number(digits);
  return relation === '>' || relation === 'above:' ? { above: Number(digits) } : { below: Number(digits) };
}
