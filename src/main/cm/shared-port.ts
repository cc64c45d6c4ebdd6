// A port that several processes listen on. Only handshakes can share one: the kernel would deal out a datagram, an
// association or a rail's socket to any of them. So each process names a port of its own for those.
import type { Cluster, Worker } from 'node:cluster';
import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { ShardwireError } from '../../shared/base/errors.js';
import { addon, errorName, requireAddon } from '../../shared/native/addon.js';
import { BACKLOG } from './listen-socket.js';

export class SharedPort {
  private readonly server;

  /** node:cluster closes the port by itself when it disconnects the worker, and `onClose` follows. */
  constructor(onSocket: (socket: Socket) => void, onClose: () => void) {
    this.server = createServer(onSocket).on('close', onClose);
  }

  get address(): AddressInfo {
    return this.server.address() as AddressInfo;
  }

  /** Among a cluster's workers its primary deals out the connections. Among other processes the kernel does. */
  async open(host: string, port: number, worker: Worker | undefined): Promise<void> {
    // The primary does not answer a worker that it is disconnecting.
    const onDisconnect = (): void =>
      void this.server.emit(
        'error',
        new ShardwireError('ERR_CLOSED', 'Cannot listen: node:cluster has disconnected this worker.'),
      );
    const where = worker ? { host, port, backlog: BACKLOG } : { fd: bindReusing(host, port) };
    const listening = once(this.server, 'listening');
    worker?.once('disconnect', onDisconnect);
    if (worker?.isConnected() === false) onDisconnect();
    else this.server.listen(where, BACKLOG);
    await listening.finally(() => worker?.off('disconnect', onDisconnect));
    // A failed accept (for lack of descriptors, say) affects only that client.
    this.server.on('error', () => undefined);
  }

  stopAccepting(): void {
    this.server.close();
  }
}

/** node:net has `reusePort` only from Node 22.12. */
function bindReusing(host: string, port: number): number {
  requireAddon('"reusePort"');
  const result = addon.bindReusing(host, port);
  if (result >= 0) return result;
  throw Object.assign(new Error(`bind ${errorName(result)}`), { code: errorName(result) });
}

/** Undefined if this process is none. */
export function findClusterWorker(): Worker | undefined {
  return (process.getBuiltinModule('node:cluster') as unknown as Cluster).worker;
}
