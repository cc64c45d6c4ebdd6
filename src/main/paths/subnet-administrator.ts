import { Deferred } from '../../shared/base/deferred.js';
import { ShardwireError } from '../../shared/base/errors.js';
import type { UmadPort } from '../../shared/native/umad.js';
import type { PathFields, PathRecord } from '../../shared/wire/path-record.js';
import { recordOf, SaStatus, statusOf } from '../../shared/wire/sa-mad.js';
import type { LocalPort } from './local-port.js';
import { describe } from './query.js';
import { SaAgent, TRY_MS } from './sa-agent.js';
import type { PathSource } from './source.js';

const TRIES = 3;
/** For each port. */
const MAX_IN_FLIGHT = 8;
const MAX_WAITING = 65_536;

/** Path records from the subnet administrator, with one query queue for each InfiniBand port. */
export class SubnetAdministrator implements PathSource {
  private readonly queues = new Map<string, QueryQueue>();

  find(port: LocalPort, query: PathFields): Promise<PathRecord> | undefined {
    if (port.kind !== 'infiniband') return undefined;
    const queue = this.queues.get(port.name) ?? new QueryQueue();
    this.queues.set(port.name, queue);
    return queue.ask(port.umad, query);
  }

  async close(): Promise<void> {
    const cause = new ShardwireError('ERR_CLOSED', 'The engine was closed.');
    await Promise.all([...this.queues.values()].map(({ agent }) => agent.close(cause)));
  }
}

class QueryQueue {
  readonly agent = new SaAgent();
  /** Oldest first. Each resolves with undefined when it may be sent, or with the error that fails it. */
  private readonly waiting = new Set<Deferred<ShardwireError | undefined>>();
  private inFlight = 0;
  private answers = 0;

  async ask(port: UmadPort, query: PathFields): Promise<PathRecord> {
    if (this.inFlight < MAX_IN_FLIGHT) this.inFlight++;
    else await this.awaitTurn();
    try {
      return read(await this.askWithRetries(port, query), query);
    } finally {
      const [next] = this.waiting;
      if (this.waiting.delete(next)) next.resolve(undefined);
      else this.inFlight--;
    }
  }

  private async awaitTurn(): Promise<void> {
    if (this.waiting.size === MAX_WAITING) {
      throw new ShardwireError('ERR_NO_RESOURCES', `${MAX_WAITING} queries are waiting for the subnet administrator.`);
    }
    const turn = new Deferred<ShardwireError | undefined>();
    this.waiting.add(turn);
    const failure = await turn.promise;
    if (failure) throw failure;
  }

  private async askWithRetries(port: UmadPort, query: PathFields): Promise<Buffer> {
    const { answers } = this;
    for (let tried = 0; tried < TRIES; tried++) {
      const answer = await this.agent.ask(port, query);
      if (!answer) continue;
      this.answers++;
      return answer;
    }
    const silence = new ShardwireError(
      'ERR_TIMEOUT',
      `The subnet administrator at LID ${port.managerLid} did not answer ${TRIES} tries of ${TRY_MS} ms. Is the subnet manager running?`,
    );
    // If it has answered no query meanwhile, those in the queue would each time out in turn.
    if (answers === this.answers) {
      for (const turn of this.waiting) turn.resolve(silence);
      this.waiting.clear();
    }
    throw silence;
  }
}

function read(answer: Buffer, query: PathFields): PathRecord {
  const status = statusOf(answer);
  if (status === SaStatus.Done) return recordOf(answer);
  const isKnown = status === SaStatus.NoRecords || status === SaStatus.InvalidGid;
  const detail = isKnown ? '' : `: it refused the query with status 0x${status.toString(16)}`;
  throw new ShardwireError('ERR_NO_PATH', `The subnet administrator has no path for ${describe(query)}${detail}.`);
}
