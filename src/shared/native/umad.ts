import { loadOptionalAddon } from './optional.js';

export interface UmadPort {
  readonly adapter: string;
  readonly number: number;
  readonly linkLayer: string;
  readonly state: number;
  readonly lid: number;
  readonly lmc: number;
  readonly managerLid: number;
  readonly managerSl: number;
  readonly gid: Buffer;
  readonly pkeys: readonly number[];
}

declare const opaque: unique symbol;
export interface UmadAgent {
  readonly [opaque]: 'agent';
}

/** A number in place of a result is -errno. */
interface Umad {
  listPorts(): Promise<UmadPort[]>;
  open(adapter: string, port: number): Promise<UmadAgent | number>;
  close(agent: UmadAgent): void;
  /** If no answer comes in time, the datagram itself is received, with a `status` that is not 0. */
  send(agent: UmadAgent, mad: Uint8Array, lid: number, sl: number, pkeyIndex: number, timeoutMs: number): number;
  receive(agent: UmadAgent, timeoutMs: number): Promise<{ status: number; mad: Buffer } | number>;
}

let loaded: Umad | undefined;

/** Throws why it cannot be loaded. */
export function umad(): Umad {
  return (loaded ??= loadOptionalAddon('umad', 'libibumad', 'libibumad3') as Umad);
}
