import type { LinkId } from '../../shared/link/link.js';

interface Bundle {
  readonly name: string;
  readonly number: number;
  size: number;
}

/** Numbers a shard's bundles (links that share heartbeats) from 1, so that the heartbeat monitor can index a table. */
export class Bundles {
  private readonly byName = new Map<string, Bundle>();
  private readonly byLink = new Map<LinkId, Bundle>();
  private readonly freeNumbers: number[] = [];

  /** Returns the bundle's number. */
  add(link: LinkId, name: string): number {
    const bundle = this.byName.get(name) ?? { name, number: this.freeNumbers.pop() ?? this.byName.size + 1, size: 0 };
    bundle.size++;
    this.byName.set(name, bundle);
    this.byLink.set(link, bundle);
    return bundle.number;
  }

  remove(link: LinkId): void {
    const bundle = this.byLink.get(link);
    this.byLink.delete(link);
    if (!bundle || --bundle.size > 0) return;
    this.byName.delete(bundle.name);
    this.freeNumbers.push(bundle.number);
  }
}
