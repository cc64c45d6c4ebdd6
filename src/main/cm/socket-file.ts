// A listener's Unix socket, and its file.
import { once } from 'node:events';
import { chmodSync, closeSync, constants as flags, fstatSync, lstatSync, openSync, rmSync, type Stats } from 'node:fs';
import { createServer, type Socket } from 'node:net';
import { constants } from 'node:os';
import { ShardwireError } from '../../shared/base/errors.js';
import { overUnixSocket } from '../../shared/devices/index.js';
import { addon, errorName, requireAddon, systemError } from '../../shared/native/addon.js';
import { BACKLOG } from './listen-socket.js';
import type { HandshakeContext } from './transport-parameters.js';

const { EADDRINUSE, ECONNREFUSED, EACCES, EROFS } = constants.errno;
/** node:fs does not have it. */
const O_PATH = 0o10_000_000;

/** For handshakes on a Unix socket: the engine's devices that need no IP address. */
export function forUnixSocket(context: HandshakeContext): HandshakeContext {
  const devices = context.settings.devices.flatMap(({ label, device }) =>
    overUnixSocket(device).map((each) => ({ label, device: each, name: undefined })),
  );
  if (devices.length > 0) return { ...context, settings: { ...context.settings, devices, rails: 1 } };
  throw new ShardwireError('ERR_UNSUPPORTED', 'A Unix socket needs shm or tcp among the engine\'s "devices".');
}

export class SocketFile {
  private readonly server;
  private own: Stats | undefined = undefined;

  constructor(
    private readonly path: string,
    onSocket: (socket: Socket) => void,
  ) {
    this.server = createServer(onSocket);
  }

  /** Nobody else can connect before the file has its mode. */
  async open(mode: number): Promise<void> {
    const { path } = this;
    requireAddon('Listening at a "path"');
    let fd = addon.listenAtPath(path);
    if (fd === -EADDRINUSE && this.removeIfDead()) fd = addon.listenAtPath(path);
    if (fd < 0) {
      const codes = { [-EADDRINUSE]: 'ERR_ADDRESS_IN_USE', [-EACCES]: 'ERR_ACCESS', [-EROFS]: 'ERR_ACCESS' } as Partial<
        Record<number, string>
      >;
      throw systemError(codes[fd] ?? 'ERR_INVALID_ARGUMENT', `listen on ${JSON.stringify(path)}`, errorName(fd));
    }
    const listening = once(this.server.listen({ fd, exclusive: true }, BACKLOG), 'listening');
    this.own = setMode(path, mode);
    await listening;
    // A failed accept (for lack of descriptors, say) affects only that client.
    this.server.on('error', () => undefined);
  }

  /** Leaves the file if it is another listener's by now. */
  stopAccepting(): void {
    try {
      if (this.own && isSameFile(this.own, this.path)) rmSync(this.path);
    } catch {
      // The next listener finds it dead.
    }
    this.server.close();
  }

  private removeIfDead(): boolean {
    const { path } = this;
    const found = lstatSync(path, { throwIfNoEntry: false });
    if (found && !found.isSocket())
      throw new ShardwireError(
        'ERR_ADDRESS_IN_USE',
        `Cannot listen on ${JSON.stringify(path)}: it exists, and is not a socket.`,
      );
    const probe = addon.connectLocal(path);
    if (probe >= 0) addon.close(probe);
    if (found && (probe !== -ECONNREFUSED || !isSameFile(found, path))) return false;
    rmSync(path, { force: true });
    return true;
  }
}

/** By a descriptor, since another user of the folder could put a link to some other file in the socket's place. */
function setMode(path: string, mode: number): Stats {
  const fd = openSync(path, O_PATH | flags.O_NOFOLLOW);
  try {
    const stats = fstatSync(fd);
    if (!stats.isSocket())
      throw new ShardwireError('ERR_ADDRESS_IN_USE', `${JSON.stringify(path)} was replaced by another file.`);
    chmodSync(`/proc/self/fd/${fd}`, mode);
    return stats;
  } finally {
    closeSync(fd);
  }
}

function isSameFile({ ino, dev, birthtimeMs }: Stats, path: string): boolean {
  const now = lstatSync(path, { throwIfNoEntry: false });
  return now?.ino === ino && now.dev === dev && now.birthtimeMs === birthtimeMs;
}
