import type { Layout } from '../../memory/layout.js';
import { Lists } from '../../memory/lists.js';
import { FRAGMENT_ID_LIMIT, type FragmentId } from '../../memory/pool.js';
import { NONE, Table } from '../../memory/table.js';
import type { LinkId } from '../link.js';

const BUCKET_BITS = 14;

const enum Field {
  /** Plus one, while the fragment is the latest of its ordering. Otherwise 0. */
  Bucket,
  Link,
  Ordering,
  Width,
}

/**
 * Finds the latest unacknowledged fragment of an ordering, which the next must follow. One hash table for all links.
 */
export class OrderingTails {
  private readonly buckets: Lists;
  private readonly fragments: Table<Field>;

  constructor(layout: Layout) {
    this.buckets = new Lists(layout, 1 << BUCKET_BITS, FRAGMENT_ID_LIMIT);
    this.fragments = new Table(layout, FRAGMENT_ID_LIMIT, Field.Width);
  }

  /** Returns the fragment that was the ordering's latest, or NONE. */
  append(link: LinkId, ordering: number, fragment: FragmentId): FragmentId {
    const { buckets, fragments } = this;
    const bucket = Math.imul(ordering ^ (link << 17), 0x9e3779b1) >>> (32 - BUCKET_BITS);
    let latest = buckets.first(bucket);
    while (
      latest !== NONE &&
      (fragments.get(latest, Field.Link) !== link || fragments.get(latest, Field.Ordering) !== ordering)
    )
      latest = buckets.next(latest);
    if (latest !== NONE) this.forget(latest);
    fragments.set(fragment, Field.Bucket, bucket + 1);
    fragments.set(fragment, Field.Link, link);
    fragments.set(fragment, Field.Ordering, ordering);
    buckets.push(bucket, fragment);
    return latest;
  }

  forget(fragment: FragmentId): void {
    const bucket = this.fragments.get(fragment, Field.Bucket);
    if (bucket === 0) return;
    this.buckets.remove(bucket - 1, fragment);
    this.fragments.set(fragment, Field.Bucket, 0);
  }
}
