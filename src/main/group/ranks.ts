import { isUint8Array } from 'node:util/types';
import { checkInteger } from '../../shared/base/checks.js';
import { checkDeadline, type Deadline, DEADLINE_KEYS } from '../../shared/base/deadline.js';
import type { Data } from '../../shared/channel/api.js';
import { keepable } from '../../shared/channel/lent-views.js';
import { toMessage } from '../../shared/channel/payload.js';
import { LAST_TAG, streamOfTag } from '../../shared/wire/group.js';
import type { Ranks, TaggedMessage } from './api.js';
import type { Mesh } from './mesh.js';
import { ANY } from './messaging/matcher.js';

const MATCH_KEYS = ['from', 'tag', ...DEADLINE_KEYS] as const;

/** The public Ranks: it checks arguments, and passes tagged sends and receives to a mesh. */
export class MeshRanks implements Ranks {
  readonly size: number;
  readonly #mesh: Mesh;

  constructor(mesh: Mesh) {
    this.#mesh = mesh;
    this.size = mesh.rankMap.size;
  }

  async send(rank: number, tag: number, data: Data, options?: Deadline): Promise<void> {
    checkInteger('rank', rank, 0, this.size - 1);
    checkInteger('tag', tag, 0, LAST_TAG);
    checkDeadline(options);
    await this.#mesh.send(rank, streamOfTag(tag), tag, partsOf(data).map(keepable), options);
  }

  async receive(match?: { from?: number; tag?: number } & Deadline): Promise<TaggedMessage> {
    checkDeadline(match, MATCH_KEYS);
    const from = match?.from === undefined ? ANY : checkInteger('from', match.from, 0, this.size - 1);
    const tag = match?.tag === undefined ? ANY : checkInteger('tag', match.tag, 0, LAST_TAG);
    return await this.#mesh.receive(this.#mesh.tagged, from, tag, match);
  }

  async close(options?: Deadline): Promise<void> {
    checkDeadline(options);
    await this.#mesh.close(options);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#mesh.finishNothing();
    await this.close().catch(() => undefined);
  }
}

export function partsOf(data: Data): readonly Uint8Array[] {
  const message = toMessage(data);
  return isUint8Array(message) ? [message] : message;
}
