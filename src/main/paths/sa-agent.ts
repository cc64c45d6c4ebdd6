import { constants } from 'node:os';
import { ShardwireError } from '../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../shared/base/timers.js';
import { errorName, systemError, WOULD_BLOCK } from '../../shared/native/addon.js';
import { umad, type UmadAgent, type UmadPort } from '../../shared/native/umad.js';
import type { PathFields } from '../../shared/wire/path-record.js';
import { encodeGet, SaStatus, statusOf, transactionIdOf } from '../../shared/wire/sa-mad.js';
import { PARTITION_MASK } from './query.js';

export const TRY_MS = 2000;
/** A receive holds a thread of libuv's pool, and a close waits for it. */
const RECEIVE_MS = 50;
const NOTHING_CAME = [-constants.errno.ETIMEDOUT, -constants.errno.EINTR, WOULD_BLOCK];

type Settle = (outcome: Buffer | ShardwireError | undefined) => void;

/** Sends one port's queries to its subnet administrator. It opens the port on demand, and again after a fault. */
export class SaAgent {
  private readonly awaited = new Map<number, Settle>();
  private opening: Promise<UmadAgent> | undefined = undefined;
  private receiving: Promise<void> | undefined = undefined;
  private lastId = 0;
  private closure: ShardwireError | undefined = undefined;

  /** One try. Resolves with the answer, or with undefined if none came. */
  async ask(port: UmadPort, query: PathFields): Promise<Buffer | undefined> {
    if (this.closure) throw this.closure;
    const opening = (this.opening ??= this.open(port));
    const agent = await opening;
    if (opening !== this.opening) return this.ask(port, query);

    const id = (this.lastId = (this.lastId + 1) >>> 0);
    const pkeyIndex = Math.max(
      port.pkeys.findIndex((pkey) => (pkey & PARTITION_MASK) === PARTITION_MASK),
      0,
    );
    const result = umad().send(agent, encodeGet(id, query), port.managerLid, port.managerSl, pkeyIndex, TRY_MS);
    if (result < 0) throw this.fail(agent, fault(port, 'send to', result));
    return new Promise((resolve, reject) => {
      const settle: Settle = (outcome) => {
        clearTimeout(timer);
        this.awaited.delete(id);
        if (outcome instanceof Error) reject(outcome);
        else resolve(outcome);
      };
      const timer = setTimeout(() => settle(undefined), TRY_MS);
      this.awaited.set(id, settle);
      this.receiving ??= this.receive(agent, port);
    });
  }

  async close(cause: ShardwireError): Promise<void> {
    const { opening, receiving } = this;
    this.closure = cause;
    this.fail(undefined, cause);
    await opening?.then(
      (agent) => umad().close(agent),
      () => undefined,
    );
    await receiving;
  }

  private async open(port: UmadPort): Promise<UmadAgent> {
    const agent = await umad().open(port.adapter, port.number);
    if (typeof agent !== 'number') return agent;
    this.opening = undefined;
    const { code, message } = fault(port, 'reach', agent);
    throw new ShardwireError(code, `${message} It takes the module ib_umad, and access to /dev/infiniband/umad*.`);
  }

  private async receive(agent: UmadAgent, port: UmadPort): Promise<void> {
    const { opening } = this;
    while (this.awaited.size > 0) {
      const received = await umad().receive(agent, RECEIVE_MS);
      if (opening !== this.opening) return;
      if (typeof received === 'number') {
        if (!NOTHING_CAME.includes(received)) this.fail(agent, fault(port, 'receive from', received));
        continue;
      }
      // A busy administrator gets no retry until this try has timed out.
      if (received.status === 0 && [SaStatus.Busy, SaStatus.NoResources].includes(statusOf(received.mad))) continue;
      this.awaited.get(transactionIdOf(received.mad))?.(received.status === 0 ? received.mad : undefined);
    }
    this.receiving = undefined;
  }

  private fail(agent: UmadAgent | undefined, cause: ShardwireError): ShardwireError {
    if (agent) umad().close(agent);
    this.opening = this.receiving = undefined;
    for (const settle of this.awaited.values()) settle(cause);
    return cause;
  }
}

function fault({ adapter, number }: UmadPort, verb: string, result: number): ShardwireError {
  const name = errorName(result);
  const code = name === 'EACCES' || name === 'EPERM' ? 'ERR_ACCESS' : 'ERR_UNREACHABLE';
  return systemError(code, `${verb} the subnet administrator through ${adapter}:${number}`, name);
}
