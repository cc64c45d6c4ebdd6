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
  const { remoteAddress = LOOPBACK } = socket;
  const host = isLinkLocal(remoteAddress) ? remoteAddress : plain(remoteAddress);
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

/** The addresses by which others might reach this host: IPv4 first, link-local last. */
export function ownHosts(): string[] {
  const order = (host: string): number => isIP(host) + Number(isLinkLocal(host));
  const hosts = [...new Set(ownAddresses().map(({ address }) => address))].sort((a, b) => order(a) - order(b));
  return hosts.length > 0 ? hosts.slice(0, MAX_PORT_HOSTS) : [LOOPBACK];
}

export function isOwnHost(host: string): boolean {
  return ownAddresses().some(({ address }) => address === withoutZone(host));
}

/**
 * Drops addresses that this host has too, such as docker0's, since they lead back here. If that leaves only link-local
 * ones, which come and go with containers, the name may well be of this host.
 */
export function targetOf({ hosts, port }: PortName): { hosts: string[]; port: number } {
  const foreign = hosts.filter((host) => !isOwnHost(host));
  const mayBeHere = foreign.length < hosts.length && foreign.every(isLinkLocal);
  return { hosts: [...(mayBeHere ? [LOOPBACK] : []), ...foreign.flatMap(inEveryZone)], port };
}

/**
 * A zone such as `%eth0` means something on one host only, so a link-local address is tried on each interface. Hosts tend
 * to name theirs alike, so the one that is named goes first.
 */
export function inEveryZone(host: string): string[] {
  if (!isLinkLocal(host)) return [host];
  // node:net takes no zone with an underscore.
  const hosts = ownZones()
    .map((zone) => `${withoutZone(host)}%${zone}`)
    .filter(isIPv6);
  if (hosts.includes(host)) return [host, ...hosts.filter((other) => other !== host)];
  return hosts.length > 0 ? hosts : [host];
}

/** The addresses to try for `host`, as another host saw it. This rank reaches that one at `via`. */
export function withOwnZones(host: string, via: string): string[] {
  if (!isLinkLocal(host) || via === LOOPBACK) return [host];
  return isLinkLocal(via) ? [`${withoutZone(host)}${via.slice(withoutZone(via).length)}`] : inEveryZone(host);
}

function isLinkLocal(host: string): boolean {
  return /^fe80:/i.test(host);
}

function withoutZone(host: string): string {
  return host.split('%')[0];
}

function ownZones(): string[] {
  return [...new Set(ownAddresses().flatMap(({ address, zone }) => (isLinkLocal(address) ? zone : [])))];
}

function ownAddresses(): { address: string; zone: string }[] {
  return Object.entries(networkInterfaces()).flatMap(([zone, addresses = []]) =>
    addresses.filter(({ internal }) => !internal).map(({ address }) => ({ address, zone })),
  );
}
