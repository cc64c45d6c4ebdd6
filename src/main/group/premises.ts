import { createHmac } from 'node:crypto';
import type { Deadline } from '../../shared/base/deadline.js';
import type { Manager } from '../cm/agreement.js';

/** Something that the engine closes with itself, and waits for. */
export interface Tenant {
  close(deadline: Deadline): Promise<void>;
  readonly finished: Promise<unknown>;
}

/** What a group needs of its engine. */
export interface Premises {
  readonly manager: Manager;
  /** Throws if the engine has been closed. */
  admit(tenant: Tenant): void;
}

/** A secret for one job or port. Who overhears the token still lacks `secret`. */
export function deriveSecret(secret: Buffer | undefined, token: Buffer): Buffer {
  return createHmac('sha256', secret ?? '')
    .update('shardwire group')
    .update(token)
    .digest();
}
