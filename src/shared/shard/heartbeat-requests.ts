import { type LinkId, MAX_LINKS } from '../link/link.js';
import { takeFlag } from '../memory/doorbell.js';
import type { Layout } from '../memory/layout.js';

/** Lets any thread ask a shard for a link's heartbeat, without its lock. That is rare, so taking them looks at every link. */
export class HeartbeatRequests {
  private readonly hasAny: Int32Array;
  private readonly flags: Int32Array;

  constructor(layout: Layout) {
    this.hasAny = layout.words(1);
    this.flags = layout.words(MAX_LINKS);
  }

  add(link: LinkId): void {
    Atomics.store(this.flags, link, 1);
    Atomics.store(this.hasAny, 0, 1);
  }

  drain(reader: { heartbeatRequested(link: LinkId): void }): void {
    // Every round comes here, and taking the lock has ordered this read.
    if (this.hasAny[0] === 0 || !takeFlag(this.hasAny, 0)) return;
    for (let link = this.flags.indexOf(1); link >= 0; link = this.flags.indexOf(1, link + 1)) {
      Atomics.store(this.flags, link, 0);
      reader.heartbeatRequested(link);
    }
  }
}
