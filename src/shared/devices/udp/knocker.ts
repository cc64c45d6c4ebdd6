import { ShardwireError } from '../../base/errors.js';
import { clearTimeout, monotonicMs, nextTurn, setTimeout } from '../../base/timers.js';
import { isWhole, mismatchOf } from '../../link/reliable/screen.js';
import { errorName } from '../../native/addon.js';
import { Flag } from '../../wire/segment.js';
import { greet, type UdpEndpoint } from './endpoint.js';
import { readHeaders } from './reader.js';

const KNOCK_EVERY_MS = 25;
/** Before and after the peer has shown that it is not merely busy. Together they take less than a second. */
const FIRST_WAIT_MS = 500;
const LAST_WAIT_MS = 150;

/** The connecting side's test of whether datagrams pass both ways. It also shows the listener where they come from. */
export class Knocker {
  private isWelcome = false;
  private wake = (): void => undefined;
  private lastResult = 0;

  constructor(
    private readonly endpoint: UdpEndpoint,
    private readonly signal: AbortSignal,
  ) {}

  async getIn(ping: () => Promise<void>): Promise<void> {
    const { tokenLow, tokenHigh, generation } = this.endpoint.identity;
    const reader = readHeaders(this.endpoint.socket, (segment, byteCount) => {
      if (!isWhole(segment, byteCount) || mismatchOf(segment, tokenLow, tokenHigh, generation) !== undefined) return;
      this.isWelcome = true;
      this.wake();
    });
    try {
      if (await this.knockFor(FIRST_WAIT_MS)) return;
      await ping();
      if (await this.knockFor(LAST_WAIT_MS)) return;
    } finally {
      reader.close();
    }
    const detail = this.lastResult < 0 ? ` (sending failed with ${errorName(this.lastResult)})` : '';
    throw new ShardwireError(
      'ERR_UNREACHABLE',
      `no datagram came back${detail}, so UDP to or from the listener's port seems to be blocked`,
    );
  }

  private async knockFor(durationMs: number): Promise<boolean> {
    for (const end = monotonicMs() + durationMs; !this.isWelcome && monotonicMs() < end;) {
      this.signal.throwIfAborted();
      this.lastResult = greet(this.endpoint, Flag.Knock);
      let timer: NodeJS.Timeout | undefined;
      await new Promise<void>((resolve) => (timer = setTimeout((this.wake = resolve), KNOCK_EVERY_MS)));
      clearTimeout(timer);
    }
    // Timers run before sockets are read, and this thread may have been blocked.
    if (!this.isWelcome) await nextTurn();
    return this.isWelcome;
  }
}
