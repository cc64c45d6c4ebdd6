// Which addresses ranks listen on and connect to.
import { isIP, isIPv6, type Socket } from 'node:net';
import { networkInterfaces } from 'node:os';
import { protocolError } from '../../../shared/base/errors.js';
import { plain } from '../../../shared/devices/network-interface.js';
import type { Frame } from '../../../shared/wire/handshake.js';
import { MAX_PORT_HOSTS, type PortName } from '../../../shared/wire/port-name.js';
import { isLoopback } from '../../cm/address.js';

/** When advertised, it stands for the host of that job's rank 0, which each member reaches by an address of its own. */
export const LOOPBACK = '127.0.0.1';

export function hostOfPeer(socket: Socket): string {
  const host = plain(socket.remoteAddress ?? LOOPBACK);
  return isLoopback(host) ? LOOPBACK : host;
}

export function readHost(frame: Frame, name: string): string {
  const host = frame.text(name);
  if (!isIP(host)) throw protocolError(`"${name}" is no IP address`);
  return host;
}

/** The first that is not loopback. */
export function firstRemote(...hosts: string[]): string {
  return hosts.find((host) => host !== LOOPBACK) ?? LOOPBACK;
}

/** The address that ranks on these hosts listen on: loopback, if that is enough. */
export function listenHostFor(hosts: readonly string[]): string {
  if (hosts.some((host) => isIPv6(host))) return '::';
  return firstRemote(...hosts) === LOOPBACK ? LOOPBACK : '0.0.0.0';
}

/** The addresses by which others might reach this host, IPv4 first. */
export function ownHosts(): string[] {
  const hosts = allOwnHosts().sort((a, b) => isIP(a) - isIP(b));
  return hosts.length > 0 ? hosts.slice(0, MAX_PORT_HOSTS) : [LOOPBACK];
}

/**
 * Drops addresses that this host has too, such as docker0's, since they lead back here. If none is left, uses loopback.
 */
export function targetOf({ hosts, port }: PortName): { hosts: string[]; port: number } {
  const own = allOwnHosts();
  const foreign = hosts.filter((host) => !own.includes(host));
  return { hosts: foreign.length > 0 ? foreign : [LOOPBACK], port };
}

function allOwnHosts(): string[] {
  return Object.values(networkInterfaces())
    .flatMap((addresses = []) => addresses)
    .filter(({ internal, address }) => !internal && !address.startsWith('fe80:'))
    .map(({ address }) => address);
}
