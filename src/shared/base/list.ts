/** An item is in at most one list at a time. */
export abstract class ListItem {
  earlier: this | undefined = undefined;
  later: this | undefined = undefined;
}

/** A first-in, first-out list from which any item can be removed in constant time. */
export class List<T extends ListItem> {
  first: T | undefined = undefined;
  last: T | undefined = undefined;

  has(item: T): boolean {
    return item.earlier !== undefined || this.first === item;
  }

  push(item: T): void {
    item.earlier = this.last;
    if (this.last) this.last.later = item;
    else this.first = item;
    this.last = item;
  }

  remove(item: T): void {
    const { earlier, later } = item;
    if (earlier) earlier.later = later;
    else this.first = later;
    if (later) later.earlier = earlier;
    else this.last = earlier;
    item.earlier = item.later = undefined;
  }

  shift(): T | undefined {
    const item = this.first;
    if (item) this.remove(item);
    return item;
  }
}
