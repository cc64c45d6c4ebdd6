import { MAX_AT_ONCE, type Opcode, RequestField, SendFlag, verbs } from '../../native/verbs.js';
import { SEND_ID } from './completion-poller.js';

/** Ids wrap here. */
export const ID_MASK = SEND_ID - 1;

/** Work requests of one queue pair, to be posted with one call. Only the last is signalled. */
export class Requests {
  count = 0;
  private readonly values = new Float64Array(MAX_AT_ONCE * RequestField.Width);

  add(id: number, opcode: Opcode, registration: number, offset: number, length: number, isInline = false): this {
    const { values } = this;
    const at = this.count++ * RequestField.Width;
    values[at + RequestField.Id] = SEND_ID | id;
    values[at + RequestField.Opcode] = opcode;
    values[at + RequestField.Flags] = isInline ? SendFlag.Inline : 0;
    values[at + RequestField.Registration] = registration;
    values[at + RequestField.Offset] = offset;
    values[at + RequestField.Length] = length;
    return this.setRemote(0, 0);
  }

  /** Sets the remote side of the last request: see `RequestField`. */
  setRemote(remote: number, key: number, target = 0, peerNumber = 0): this {
    const { values } = this;
    const at = (this.count - 1) * RequestField.Width;
    values[at + RequestField.Remote] = remote;
    values[at + RequestField.Key] = key >>> 0;
    values[at + RequestField.Target] = target;
    values[at + RequestField.PeerNumber] = peerNumber;
    return this;
  }

  /** Returns -errno if the adapter has refused any, and else 0. */
  post(pair: number): number {
    const { count } = this;
    if (count === 0) return 0;
    this.count = 0;
    this.values[(count - 1) * RequestField.Width + RequestField.Flags] |= SendFlag.Signalled;
    return verbs().post(pair, this.values, count);
  }
}
