import { ShardwireError } from '../../shared/base/errors.js';
import { monotonicMs } from '../../shared/base/timers.js';
import { fingerprintOf, type LocalPort } from './local-port.js';
import { type PortInventory, listLocalPorts } from './port-inventory.js';

/** Ports are rescanned when a lookup finds the last scan older than this, so an idle engine does nothing. */
const TRUSTED_MS = 1000;

/** Caches the inventory of this host's adapter ports, and reports when it changes. */
export class PortWatch {
  /** The route file's ports, used on a host without InfiniBand. */
  listed: readonly LocalPort[] = [];
  private latest: PortInventory | undefined = undefined;
  private trustedUntilMs = -Infinity;
  private scanning: Promise<void> | undefined = undefined;

  constructor(private readonly onChange: () => void) {}

  get ports(): readonly LocalPort[] | undefined {
    return this.latest?.ports;
  }

  /** Rescans the ports. Undefined if the last scan is recent enough. */
  refresh(nowMs: number): Promise<void> | undefined {
    return nowMs < this.trustedUntilMs ? undefined : (this.scanning ??= this.scan());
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

  private async scan(): Promise<void> {
    const earlier = this.latest;
    this.latest = await listLocalPorts();
    this.trustedUntilMs = monotonicMs() + TRUSTED_MS;
    this.scanning = undefined;
    if (earlier && fingerprintOf(earlier.ports) !== fingerprintOf(this.latest.ports)) this.onChange();
  }
}
