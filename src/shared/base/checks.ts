import { invalidArgument, unknownKey } from './errors.js';

export function checkInteger(name: string, value: unknown, min: number, max: number): number {
  if (typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max) return value;
  throw invalidArgument(name, `an integer from ${min} to ${max}`, value);
}

export function checkFunction(name: string, value: unknown): void {
  if (typeof value !== 'function') throw invalidArgument(name, 'a function', value);
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

export function checkObject(name: string, value: unknown): void {
  if (!isObject(value)) throw invalidArgument(name, 'an object', value);
}

/** A misspelt key would silently leave its option at the default. It allocates nothing, as every `write` may call it. */
export function checkOptions<T extends object>(name: string, value: T, known: readonly (keyof T & string)[]): void {
  checkObject(name, value);
  for (const key in value) if (!known.includes(key)) throw unknownKey(name, key, known);
}
