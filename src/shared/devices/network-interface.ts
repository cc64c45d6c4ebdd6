import { BlockList, isIP } from 'node:net';
import { networkInterfaces } from 'node:os';
import { ShardwireError } from '../base/errors.js';
import type { LinkSetup } from './device.js';
import type { Match, PortMatcher } from './ports.js';

/** For a device that uses the handshake's route: throws unless that goes through the named interface. */
export function checkInterface({ deviceName, localAddress }: LinkSetup): void {
  if (deviceName === undefined) return;
  const addresses = networkInterfaces()[deviceName];
  const own = plain(localAddress);
  if (addresses?.some(({ address, internal }) => address === own || (internal && isLoopback(own)))) return;
  const reason = addresses
    ? `the connection uses ${own}, which is not on`
    : 'there is no running network interface named';
  throw new ShardwireError('ERR_UNSUPPORTED', `${reason} ${deviceName}`);
}

const NEVER_ROUTED = ['0.0.0.0/8', '127.0.0.0/8', '169.254.0.0/16', '::/127', 'fe80::/10'];

const enum Affinity {
  Named,
  SameSubnet,
  SameAsHandshake,
}

/** Matches network interfaces for rails. Addresses are in CIDR notation, and of the handshake's family. */
export const networkInterfacePorts: PortMatcher = {
  list(deviceName, localAddress) {
    const own = plain(localAddress);
    return Object.entries(networkInterfaces())
      .filter(([name]) => name === (deviceName ?? name))
      .map(([name, all = []]) => ({
        name,
        addresses: all
          // A connection over loopback stays there, and a link-local address means nothing without its interface.
          .filter(({ internal, address }) => internal === isLoopback(own) && !address.startsWith('fe80:'))
          .flatMap(({ address, cidr }) => (cidr !== null && isIP(address) === isIP(own) ? [cidr] : [])),
      }))
      .filter(({ addresses }) => addresses.length > 0);
  },

  match(own, peer, handshake) {
    const [ownAddress, peerAddress] = [handshake.ownAddress, handshake.peerAddress].map(plain);
    if (isLoopback(ownAddress)) return { affinity: Affinity.SameAsHandshake };
    let best: Match | undefined;
    for (const cidr of own.addresses) {
      const to = addressOf(cidr);
      for (const from of peer.addresses.map(addressOf)) {
        if (to === ownAddress && from === peerAddress) return { affinity: Affinity.SameAsHandshake };
        // Hosts that run Docker all have one address in common, which leads nowhere.
        if (from === to || isIP(from) !== isIP(to)) continue;
        if (contains(cidr, from)) best = { affinity: Affinity.SameSubnet, between: { from, to } };
        else if (handshake.isNamed) best ??= { affinity: Affinity.Named, between: { from, to } };
      }
    }
    return best;
  },

  allows(own, { from, to }, isNamed) {
    const cidr = own.addresses.find((each) => addressOf(each) === from);
    if (cidr === undefined || isIP(to) !== isIP(from)) return false;
    return contains(cidr, to) || (isNamed && !NEVER_ROUTED.some((range) => contains(range, to)));
  },
};

/** Strips the `::ffff:` prefix of an IPv4-mapped address, and an IPv6 scope. */
export function plain(address: string): string {
  return address.replace(/^::ffff:|%.*$/g, '');
}

/** A loopback interface answers for all of 127/8, but lists one address. */
function isLoopback(address: string): boolean {
  return address.startsWith('127.') || address === '::1';
}

function addressOf(cidr: string): string {
  return cidr.split('/')[0];
}

function contains(cidr: string, address: string): boolean {
  const [own, other] = [addressOf(cidr), address].map((each) => (isIP(each) === 6 ? 'ipv6' : 'ipv4'));
  const subnet = new BlockList();
  subnet.addSubnet(addressOf(cidr), Number(cidr.split('/')[1]), own);
  return subnet.check(address, other);
}
