// Where the kernel will not say who owns a socket, the peer shows that it can read a file that only this user can.
import { createHmac, randomBytes, timingSafeEqual } from 'node:crypto';
import { closeSync, constants, fstatSync, openSync, readSync, unlinkSync, writeSync } from 'node:fs';
import type { Socket } from 'node:net';
import { tmpdir, userInfo } from 'node:os';
import { join } from 'node:path';
import { messageOf } from '../../shared/base/errors.js';
import { plain } from '../../shared/devices/network-interface.js';
import type { FieldValues, Frame } from '../../shared/wire/handshake.js';

const NAME_BYTES = 16;
const TOKEN_BYTES = 32;
const IS_WINDOWS = process.platform === 'win32';

/** Has `exchange` take a challenge to the peer and bring its answer. Returns why that proves nothing, or undefined. */
export async function challenge(
  socket: Socket,
  exchange: (fields: FieldValues) => Promise<Frame>,
): Promise<string | undefined> {
  const [name, token] = [randomBytes(NAME_BYTES), randomBytes(TOKEN_BYTES)];
  const expected = proofOf(token, endsOf(socket).reverse());
  const paths = pathsOf(name);
  try {
    const problems = paths.map((path) => writeToken(path, token));
    if (problems.every(Boolean)) return `no token can be written for it to read: ${problems[0]}`;
    const answer = await exchange({ challenge: name });
    if (!answer.has('proof')) return `it cannot read this user's token in ${folders().join(' or ')}`;
    return timingSafeEqual(answer.bytes('proof', expected.length), expected)
      ? undefined
      : 'its token is for another connection, as through a proxy or a NAT';
  } finally {
    paths.forEach(removeToken);
  }
}

/** The fields that answer the frame's challenge, if it has one and its file can be read. */
export function answerChallenge(socket: Socket, frame: Frame): FieldValues {
  const token = frame.has('challenge') && pathsOf(frame.bytes('challenge', NAME_BYTES)).map(readToken).find(Boolean);
  return token ? { proof: proofOf(token, endsOf(socket)) } : {};
}

/** Windows ignores modes, but keeps a home private. sudo and cron drop TMPDIR, and some sandboxes lack /tmp. */
function folders(): string[] {
  return IS_WINDOWS ? [userInfo().homedir] : [...new Set([tmpdir(), '/tmp'])];
}

function pathsOf(name: Buffer): string[] {
  return folders().map((folder) => join(folder, `shardwire-${name.toString('hex')}`));
}

/** Returns why it has failed, or undefined. */
function writeToken(path: string, token: Buffer): string | undefined {
  let fd: number | undefined;
  try {
    fd = openSync(path, 'wx', 0o600);
    const { mode, uid } = fstatSync(fd);
    if (!IS_WINDOWS && (mode & 0o077 || uid !== process.geteuid?.())) return `others could read ${path}`;
    writeSync(fd, token);
    return undefined;
  } catch (error) {
    const isForbidden = (error as NodeJS.ErrnoException).code === 'ERR_ACCESS_DENIED';
    return isForbidden ? `that needs --allow-fs-write=${folders()[0]}` : messageOf(error);
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

function readToken(path: string): Buffer | undefined {
  const token = Buffer.alloc(TOKEN_BYTES);
  let fd: number | undefined;
  try {
    // Another user may have put a link or a pipe there.
    fd = openSync(path, constants.O_RDONLY | constants.O_NOFOLLOW | constants.O_NONBLOCK);
    return readSync(fd, token) === TOKEN_BYTES ? token : undefined;
  } catch {
    return undefined;
  } finally {
    if (fd !== undefined) closeSync(fd);
  }
}

function removeToken(path: string): void {
  try {
    unlinkSync(path);
  } catch {
    // It was never made, or a virus scanner holds it. It is of no use after its handshake.
  }
}

function endsOf({ localAddress = '', localPort = 0, remoteAddress = '', remotePort = 0 }: Socket): string[] {
  return [`${plain(localAddress)} ${localPort}`, `${plain(remoteAddress)} ${remotePort}`];
}

/** It names the prover's end and then the other, so it is of no use on another connection, or sent back. */
function proofOf(token: Buffer, ends: string[]): Buffer {
  return createHmac('sha256', token).update(ends.join(' ')).digest();
}
