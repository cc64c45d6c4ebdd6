// Authentication without a secret: the kernel reports which user owns the peer's socket, or the peer reads a token.
import { ShardwireError } from '../../shared/base/errors.js';
import { errorName, hasAddon, systemError } from '../../shared/native/addon.js';
import { sockDiag } from '../../shared/native/sock-diag.js';
import { mayBeUnmapped } from '../../shared/native/users.js';
import type { FieldValues, Frame } from '../../shared/wire/handshake.js';
import type { ControlChannel } from './control-channel.js';
import { challenge } from './user-token.js';

const ROOT_UID = 0;

interface Refusal {
  /** Completes the sentence "..., and ...". */
  readonly reason: string;
  /** The peer has disconnected. */
  readonly hasLeft?: boolean;
  /** The kernel does not say. */
  readonly isUnknown?: boolean;
}

/** Why the peer of a TCP socket does not count as this process's user or root. Throws for lack of resources. */
function findRefusal(fd: number): Refusal | undefined {
  if (!hasAddon) return { reason: "without the addon the kernel cannot be asked for the peer's user", isUnknown: true };
  const uid = sockDiag.tcpPeerUid(fd);
  if (uid < 0) return explainFailure(errorName(uid));
  if (mayBeUnmapped(uid)) {
    const reason = `the peer shows as uid ${uid}, which in this user namespace stands for every unmapped user`;
    return { reason };
  }
  const ownUid = process.geteuid?.();
  if (uid === ROOT_UID || uid === ownUid) return undefined;
  return { reason: `the peer's socket belongs to uid ${uid}` };
}

function explainFailure(name: string): Refusal {
  if (name === 'ENOTCONN') return { reason: 'the peer hung up before its user was known', hasLeft: true };
  if (name === 'ENOENT') {
    const reason = "the peer's socket was not found: it is behind a NAT, has gone, or the kernel lacks tcp_diag";
    return { reason, isUnknown: true };
  }
  const error = systemError('ERR_AUTH', "ask the kernel for the peer's user", name);
  if (error.code !== 'ERR_AUTH') throw error;
  return { reason: `the kernel would not name the peer's user (NETLINK_SOCK_DIAG: ${name})`, isUnknown: true };
}

/** Makes the error for a peer that is refused. */
export type UserRule = (refusal: Refusal) => ShardwireError;

export const LISTENER_RULE: UserRule = ({ reason }) =>
  new ShardwireError(
    'ERR_AUTH',
    `A listener without a secret admits only its own user and root, and ${reason}. ` +
      'Give both sides the same "secret" or SHARDWIRE_SECRET, or listen with "insecure: true" to admit anyone.',
  );

/** For either end of a socket between ranks. A peer that disconnected may be a rank that will retry. */
export const RANK_RULE: UserRule = ({ reason, hasLeft }) =>
  new ShardwireError(
    hasLeft ? 'ERR_UNREACHABLE' : 'ERR_AUTH',
    `Ranks without a secret must run as one user, and ${reason}. ` +
      'Give every rank the same "secret" or SHARDWIRE_SECRET, or give this job another SHARDWIRE_PORT.',
  );

/** Sends the fields, and resolves with the peer's answer. */
type Exchange = (fields: FieldValues) => Promise<Frame>;

/** Throws unless the client runs as this user or root. `exchange` is called only for a challenge. */
export async function requireOwnClient(control: ControlChannel, rule: UserRule, exchange: Exchange): Promise<void> {
  const refusal = findRefusal(control.fd);
  if (refusal?.isUnknown) await requireToken(control, rule, refusal, exchange);
  else if (refusal) throw rule(refusal);
}

/** The same for the listener. `exchange` is always called, since its socket has no user until it has been accepted. */
export async function requireOwnServer(control: ControlChannel, rule: UserRule, exchange: Exchange): Promise<void> {
  const early = findRefusal(control.fd);
  if (early?.isUnknown) {
    await requireToken(control, rule, early, exchange);
    return;
  }
  await exchange({});
  const refusal = findRefusal(control.fd);
  // A socket that was found a moment ago has gone.
  if (refusal) throw rule({ ...refusal, hasLeft: refusal.hasLeft ?? refusal.isUnknown });
}

async function requireToken(
  { tcp }: ControlChannel,
  rule: UserRule,
  { reason }: Refusal,
  exchange: Exchange,
): Promise<void> {
  const problem = await challenge(tcp, exchange);
  if (problem) throw rule({ reason: `${reason}, and ${problem}` });
}
