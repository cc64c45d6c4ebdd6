// Where the kernel will not say who owns a socket, the peer shows that it can read a file that only this user can.
import { createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { closeSync, constants, openSync, readSync, rmSync, writeFileSync } from 'node:fs';
import type { Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { messageOf } from '../../shared/base/errors.js';
import { plain } from '../../shared/devices/network-interface.js';
import type { FieldValues, Frame } from '../../shared/wire/handshake.js';

const NAME_BYTES = 16;
const TOKEN_BYTES = 32;

/** Has `exchange` take a challenge to the peer and bring its answer. Returns why that proves nothing, or undefined. */
export async function challenge(
  socket: Socket,
  exchange: (fields: FieldValues) => Promise<Frame>,
): Promise<string | undefined> {
  const [name, token] = [randomBytes(NAME_BYTES), randomBytes(TOKEN_BYTES)];
  const expected = proofOf(token, endsOf(socket).reverse());
  const path = pathOf(name);
  try {
    writeFileSync(path, token, { flag: 'wx', mode: 0o600 });
  } catch (error) {
    const isForbidden = (error as NodeJS.ErrnoException).code === 'ERR_ACCESS_DENIED';
    const why = isForbidden ? `that needs --allow-fs-read and --allow-fs-write for ${tmpdir()}` : messageOf(error);
    return `no token can be written for it to read: ${why}`;
  }
  try {
    const answer = await exchange({ challenge: name });
    if (!answer.has('proof')) return `it cannot read a token in ${tmpdir()}, which takes the same user and TMPDIR`;
    return timingSafeEqual(answer.bytes('proof', expected.length), expected)
      ? undefined
      : 'its token is for another connection, as through a proxy or a NAT';
  } finally {
    rmSync(path, { force: true });
  }
}

/** The fields that answer the frame's challenge, if it has one and its file can be read. */
export function answerChallenge(socket: Socket, frame: Frame): FieldValues {
  if (!frame.has('challenge')) return {};
  const path = pathOf(frame.bytes('challenge', NAME_BYTES));
  const token = Buffer.alloc(TOKEN_BYTES);
  let fd: number | undefined;
  try {
    // Another user may have put a link or a pipe there.
    fd = openSync(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
    readSync(fd, token);
    return { proof: proofOf(token, endsOf(socket)) };
  } catch {
    return {};
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

function pathOf(name: Buffer): string {
  return join(tmpdir(), `shardwire-${name.toString('hex')}`);
}

function endsOf({ localAddress = '', localPort = 0, remoteAddress = '', remotePort = 0 }: Socket): string[] {
  return [`${plain(localAddress)} ${localPort}`, `${plain(remoteAddress)} ${remotePort}`];
}

/** It names the prover's end and then the other, so it is of no use on another connection, or sent back. */
function proofOf(token: Buffer, ends: string[]): Buffer {
  return createHmac('sha256', token).update(ends.join(' ')).digest();
}
