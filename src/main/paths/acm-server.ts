import { once } from 'node:events';
import { access, lstat, unlink } from 'node:fs/promises';
import { connect, createServer, type Socket } from 'node:net';
import { dirname } from 'node:path';
import { invalidArgument, messageOf } from '../../shared/base/errors.js';
import { clearTimeout, setTimeout } from '../../shared/base/timers.js';
import { addon, systemError } from '../../shared/native/addon.js';
import { ACM_HEADER_BYTES, AcmStatus, encodeReply, requestBytes } from '../../shared/wire/acm.js';
import { answer } from './acm-answers.js';
import type { Paths } from './cache.js';

/** For the rest of a request that has begun. A client may stay connected between requests, as librdmacm does. */
const REQUEST_TIMEOUT_MS = 5000;
const MAX_CLIENTS = 16_384;
/** The kernel's limit. Node silently truncates a longer path. */
const MAX_PATH_BYTES = 107;
const CODES: Record<string, string | undefined> = { EADDRINUSE: 'ERR_ADDRESS_IN_USE', EACCES: 'ERR_ACCESS' };

/** Offers a cache to the programs of all users, over ibacm's protocol on a Unix socket. */
export class AcmServer {
  private readonly clients = new Set<Socket>();
  private readonly server = createServer({ allowHalfOpen: true }, (socket) => void this.serve(socket));

  constructor(private readonly paths: Paths) {
    this.server.maxConnections = Math.min(MAX_CLIENTS, Math.floor(addon.descriptorLimit() * 0.9));
  }

  async listen(path: string): Promise<void> {
    // Node takes a bare number for a port.
    const file = path.includes('/') ? path : `./${path}`;
    const maxBytes = MAX_PATH_BYTES - (file.length - path.length);
    if (path === '' || Buffer.byteLength(path) > maxBytes) {
      throw invalidArgument('socket', `a path of at most ${maxBytes} bytes`, path);
    }
    try {
      // libuv would report a missing folder as EACCES.
      await access(dirname(file));
      if (await isAbandoned(file)) await unlink(file);
      await once(
        this.server.listen({ path: file, backlog: MAX_CLIENTS, readableAll: true, writableAll: true }),
        'listening',
      );
    } catch (error) {
      const name = (error as NodeJS.ErrnoException).code ?? messageOf(error);
      throw systemError(CODES[name] ?? 'ERR_INVALID_ARGUMENT', `listen on ${path}`, name, error);
    }
    // A failed accept affects only that client.
    this.server.on('error', () => undefined);
  }

  /** Removes the socket's file. */
  close(): void {
    this.server.close();
    for (const client of this.clients) client.destroy();
  }

  /** One request at a time, so a client that floods or does not read holds up only itself. */
  private async serve(socket: Socket): Promise<void> {
    const send = (reply: Buffer): Promise<unknown> => new Promise((resolve) => socket.write(reply, resolve));
    let unread = Buffer.alloc(0);
    let timer: NodeJS.Timeout | undefined;
    this.clients.add(socket.on('error', () => undefined));
    try {
      for await (const piece of socket.iterator({ destroyOnReturn: false }) as AsyncIterable<Buffer>) {
        unread = Buffer.concat([unread, piece]);
        while (unread.length >= ACM_HEADER_BYTES && !socket.destroyed) {
          const length = requestBytes(unread);
          // Where the next request would start is unknown.
          if (length === undefined) {
            await send(encodeReply(unread, AcmStatus.Invalid));
            return;
          }
          if (unread.length < length) break;
          clearTimeout(timer);
          timer = undefined;
          await send(await answer(this.paths, unread.subarray(0, length)));
          unread = unread.subarray(length);
        }
        if (unread.length > 0) timer ??= setTimeout(() => socket.destroy(), REQUEST_TIMEOUT_MS);
      }
    } catch {
      // The client has disconnected.
    } finally {
      clearTimeout(timer);
      this.clients.delete(socket.destroy());
    }
  }
}

/** Whether it is the socket of a server that has died. */
async function isAbandoned(file: string): Promise<boolean> {
  if (!(await lstat(file).catch(() => undefined))?.isSocket()) return false;
  const probe = connect({ path: file });
  const refusal = await once(probe, 'connect').then(
    () => undefined,
    (error: unknown) => (error as NodeJS.ErrnoException).code,
  );
  probe.destroy();
  return refusal === 'ECONNREFUSED';
}
