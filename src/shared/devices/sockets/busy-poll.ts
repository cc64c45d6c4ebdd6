import type { LinkId } from '../../link/link.js';
import type { Layout } from '../../memory/layout.js';

export const NO_LINK = -1;
const READS_IN_A_ROW = 4;

const enum Word {
  Link,
  Reads,
}

/**
 * Finds the link to busy-poll: one that has brought small reads several times in a row, while no other brought any.
 * Reading it without asking epoll first matters for tcp's 64 B round trip, which is a seventh longer without.
 */
export class BusyPollLink {
  private readonly words: Int32Array;

  constructor(layout: Layout) {
    this.words = layout.words(2);
  }

  get link(): LinkId {
    return this.words[Word.Reads] === READS_IN_A_ROW ? this.words[Word.Link] : NO_LINK;
  }

  onSmallRead(link: LinkId): void {
    const { words } = this;
    words[Word.Reads] = link === words[Word.Link] ? Math.min(words[Word.Reads] + 1, READS_IN_A_ROW) : 1;
    words[Word.Link] = link;
  }

  reset(): void {
    this.words[Word.Reads] = 0;
  }
}
