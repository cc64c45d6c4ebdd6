import { createHmac } from 'node:crypto';
import type { Deadline } from '../../shared/base/deadline.js';
import type { HandshakeContext } from '../cm/transport-parameters.js';

/** A group, or a join in progress, that the engine's close must close and wait for. */
export interface EngineMember {
  close(deadline: Deadline): Promise<void>;
  readonly finished: Promise<unknown>;
}

/** What a group needs of its engine. */
export interface GroupContext {
  readonly handshakeContext: HandshakeContext;
  /** Registers it with the engine. Throws if the engine has been closed. */
  admit(group: EngineMember): void;
}

/** Derives the secret of one job or port name. The token alone does not give it if `secret` is set. */
export function deriveSecret(secret: Buffer | undefined, token: Buffer): Buffer {
  return createHmac('sha256', secret ?? '')
    .update('shardwire group')
    .update(token)
    .digest();
}
