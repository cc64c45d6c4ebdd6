import { ShardwireError } from '../../shared/base/errors.js';
import { monotonicMs } from '../../shared/base/timers.js';
import { fingerprintOf, type LocalPort } from './local-port.js';
import { type PortInventory, listLocalPorts } from './port-inventory.js';

/** Ports are looked at again when a lookup finds the last look older than this, so an idle engine does nothing. */
const TRUSTED_MS = 1000;

/** What is known of this host's ports. */
export class PortWatch {
  /** They stand in on a host without InfiniBand. */
  listed: readonly LocalPort[] = [];
  private latest: PortInventory | undefined = undefined;
  private trustedUntilMs = -Infinity;
  private looking: Promise<void> | undefined = undefined;

  constructor(private readonly onChange: () => void) {}

  get ports(): readonly LocalPort[] | undefined {
    return this.latest?.ports;
  }

  /** Undefined if there is no need. */
  refresh(nowMs: number): Promise<void> | undefined {
    return nowMs < this.trustedUntilMs ? undefined : (this.looking ??= this.look());
  }

  /** Throws if there is none. */
  candidates(needsFabric: boolean): readonly LocalPort[] {
    const { ports = [], obstacle } = this.latest ?? {};
    const standIn = this.listed.length > 0 && !needsFabric && !ports.some(({ kind }) => kind === 'infiniband');
    if (standIn) return ports.length === 0 ? this.listed : [...this.listed, ...ports];
    if (ports.length > 0) return ports;
    const problem = 'There is no fabric to ask: this host has no InfiniBand or RoCE port';
    throw new ShardwireError(
      'ERR_UNSUPPORTED',
      obstacle ? `${problem} that can be seen (${obstacle}).` : `${problem}.`,
    );
  }

  private async look(): Promise<void> {
    const earlier = this.latest;
    this.latest = await listLocalPorts();
    this.trustedUntilMs = monotonicMs() + TRUSTED_MS;
    this.looking = undefined;
    if (earlier && fingerprintOf(earlier.ports) !== fingerprintOf(this.latest.ports)) this.onChange();
  }
}
