import { CACHE_LINE_WORDS, type Layout } from './layout.js';

/** Records of up to 16 words, one cache line each. `Field` is the enum that names the words. */
export class LineTable<Field extends number> {
  readonly words: Int32Array;

  constructor(layout: Layout, capacity: number) {
    this.words = layout.words(capacity * CACHE_LINE_WORDS);
  }

  /** The index in `words`, for an atomic access. */
  indexOf(record: number, field: Field): number {
    return record * CACHE_LINE_WORDS + field;
  }

  get(record: number, field: Field): number {
    return this.words[record * CACHE_LINE_WORDS + field];
  }

  set(record: number, field: Field, value: number): void {
    this.words[record * CACHE_LINE_WORDS + field] = value;
  }

  clear(record: number): void {
    this.words.fill(0, record * CACHE_LINE_WORDS, (record + 1) * CACHE_LINE_WORDS);
  }
}
