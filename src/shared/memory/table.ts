import type { Layout } from './layout.js';

/** Rows of numbers in shared memory, for use under a lock. `Field` is the enum that names the columns. */
export class Table<Field extends number> {
  private readonly values: Float64Array;

  constructor(
    layout: Layout,
    rows: number,
    private readonly width: number,
  ) {
    this.values = layout.doubles(rows * width);
  }

  get(row: number, field: Field): number {
    return this.values[row * this.width + field];
  }

  set(row: number, field: Field, value: number): void {
    this.values[row * this.width + field] = value;
  }

  /** Returns the sum. */
  add(row: number, field: Field, amount: number): number {
    return (this.values[row * this.width + field] += amount);
  }

  copy(from: number, to: number): void {
    const { values, width } = this;
    for (let field = 0; field < width; field++) values[to * width + field] = values[from * width + field];
  }

  clear(row: number): void {
    this.values.fill(0, row * this.width, (row + 1) * this.width);
  }
}

/** No row of a slab and no member of a list has this number. */
export const NONE = 0;

const enum Word {
  FirstFree,
  EverTaken,
  InUse,
}

/** A table whose rows are lent out. Returned rows go out again first, so few pages are touched. */
export class RowPool<Field extends number> extends Table<Field> {
  private readonly words: Int32Array;
  private readonly nextFree: Int32Array;

  constructor(
    layout: Layout,
    private readonly rows: number,
    width: number,
  ) {
    super(layout, rows, width);
    this.words = layout.words(3);
    this.nextFree = layout.words(rows);
  }

  get isHalfTaken(): boolean {
    return this.words[Word.InUse] >= this.rows / 2;
  }

  get isFull(): boolean {
    return this.words[Word.InUse] === this.rows - 1;
  }

  /** The row holds whatever it last did. NONE if all are taken. */
  take(): number {
    if (this.isFull) return NONE;
    const { words } = this;
    const row = words[Word.FirstFree];
    words[Word.InUse]++;
    if (row === NONE) return ++words[Word.EverTaken];
    words[Word.FirstFree] = this.nextFree[row];
    return row;
  }

  giveBack(row: number): void {
    this.nextFree[row] = this.words[Word.FirstFree];
    this.words[Word.FirstFree] = row;
    this.words[Word.InUse]--;
  }
}
