import { randomBytes } from 'node:crypto';
import { messageOf, ShardwireError } from '../../shared/base/errors.js';
import { monotonicMs, sleep } from '../../shared/base/timers.js';
import { TOKEN_BYTES } from '../../shared/channel/path-test.js';
import type { RailSet } from '../rails/rail-set.js';
import type { NewRail } from '../shards/rail-host.js';
import type { Manager } from './agreement.js';
import { Call } from './call.js';
import { greetListener } from './greeting.js';
import type { Target } from './happy-eyeballs.js';

const JOIN_TIMEOUT_MS = 5000;
/** Between tries it waits an eighth of the time that the rail has been missing, within these bounds. */
const SHORTEST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 30_000;
/** Between any two of this thread's tries, since one cut cable can cost thousands of connections a rail. */
const REDIAL_SPACING_MS = 10;
const LEAST_GRACE_MS = 500;

let nextRedialMs = 0;

/**
 * Dials each of a bond's rails, and again whenever it is lost. Resolves when one has joined and the others that reach
 * the peer have had a while to, so that the connection starts with all rails that work.
 */
export async function layRails(manager: Manager, rails: RailSet, target: Target): Promise<void> {
  const startMs = monotonicMs();
  const firstTries = rails.terms.plan.map((_, index) => {
    const dial = (): RailDial => new RailDial(manager, rails, index, target);
    const first = dial();
    rails.keepUntil(keepRail(rails, index, first, dial));
    return first;
  });
  await Promise.any(firstTries.map(({ joined }) => joined)).catch((cause: unknown) => {
    throw new ShardwireError('ERR_UNREACHABLE', 'No rail could be made.', { cause });
  });
  const others = firstTries.filter(({ hasReachedPeer }) => hasReachedPeer).map(({ joined }) => joined);
  const graceMs = Math.max(2 * (monotonicMs() - startMs), LEAST_GRACE_MS);
  await Promise.race([Promise.allSettled(others), sleep(graceMs, undefined, { ref: false })]);
}

async function keepRail(rails: RailSet, index: number, first: RailDial, dial: () => RailDial): Promise<void> {
  const { signal } = rails;
  let missingSinceMs = monotonicMs();
  for (let latest = first; ; latest = dial()) {
    try {
      const { closed } = await latest.joined;
      await closed;
      missingSinceMs = monotonicMs();
    } catch (error) {
      if (!signal.aborted) rails.noteProblem(index, messageOf(error));
    }
    const pauseMs = Math.min(Math.max((monotonicMs() - missingSinceMs) / 8, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS);
    try {
      await sleep(pauseMs, undefined, { signal });
      await sleep(takeRedialTurn(), undefined, { signal });
    } catch {
      return;
    }
  }
}

/** Returns how long to wait for it. */
function takeRedialTurn(): number {
  const nowMs = monotonicMs();
  const waitMs = Math.max(nextRedialMs - nowMs, 0);
  nextRedialMs = nowMs + waitMs + REDIAL_SPACING_MS;
  return waitMs;
}

/** One try at joining a rail to its bond. */
class RailDial extends Call {
  readonly joined: NewRail['result'];

  constructor(
    manager: Manager,
    private readonly rails: RailSet,
    private readonly index: number,
    { host, port }: Target,
  ) {
    const { between } = rails.terms.plan[index];
    super(manager, { host: between?.to ?? host, port, localAddress: between?.from });
    this.joined = this.place({ timeoutMs: JOIN_TIMEOUT_MS, signal: rails.signal }, () => this.run());
  }

  get hasReachedPeer(): boolean {
    return this.remoteAddress !== '';
  }

  private async run(): NewRail['result'] {
    const { rails, index } = this;
    const { device } = rails.terms;
    await greetListener(this.conversation, rails.key, rails.id);
    const token = randomBytes(TOKEN_BYTES);
    const meeting = this.railMeeting(rails, index, token, this.aborter.signal);
    const endpoint = await this.negotiate(device, meeting, { rail: index });
    if (typeof endpoint === 'string') throw new ShardwireError('ERR_UNREACHABLE', endpoint);
    return this.testRail(rails, index, endpoint, token);
  }
}
