import { once } from 'node:events';
import type { AddressInfo, Server } from 'node:net';

/** On TCP at `host`, or else on an abstract Unix socket. Returns the address. */
export async function listenOn(server: Server, host: string | undefined): Promise<string> {
  const path = `\0shardwire-bench-${process.pid}`;
  await once(server.listen(host ? { host, port: 0, backlog: 4096 } : { path, backlog: 4096 }), 'listening');
  return host ? String((server.address() as AddressInfo).port) : path;
}

export function targetOf(address: string, host: string | undefined): { path: string } | { host: string; port: number } {
  return host ? { host, port: Number(address) } : { path: address };
}

export function mediumOf(host: string | undefined): string {
  return host ? 'tcp' : 'unix';
}
