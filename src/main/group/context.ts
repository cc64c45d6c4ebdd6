import { createHmac } from 'node:crypto';
import type { Deadline } from '../../shared/base/deadline.js';
import type { HandshakeContext } from '../cm/transport-parameters.js';

/** Something that the engine closes with itself, and waits for. */
export interface EngineMember {
  close(deadline: Deadline): Promise<void>;
  readonly finished: Promise<unknown>;
}

/** What a group needs of its engine. */
export interface GroupContext {
  readonly manager: HandshakeContext;
  /** Throws if the engine has been closed. */
  admit(group: EngineMember): void;
}

/** A secret for one job or port. Who overhears the token still lacks `secret`. */
export function deriveSecret(secret: Buffer | undefined, token: Buffer): Buffer {
  return createHmac('sha256', secret ?? '')
    .update('shardwire group')
    .update(token)
    .digest();
}
