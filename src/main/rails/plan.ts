// Plans which interfaces or adapter ports a connection's rails use. The client lists its own; the server pairs them.
import { protocolError } from '../../shared/base/errors.js';
import type { Device } from '../../shared/devices/device.js';
import type { DevicePort, Match } from '../../shared/devices/ports.js';
import type { FieldValues, Frame } from '../../shared/wire/handshake.js';
import { MAX_RAILS, type Settings } from '../settings.js';

/** With these, the list of ports fits a handshake frame. */
const MAX_PORTS = MAX_RAILS;
const MAX_ADDRESSES = 4;

/** One side's view of a rail. */
export interface PlannedRail {
  readonly portName: string;
  readonly between: Match['between'];
}

export interface OwnPorts {
  readonly ports: readonly DevicePort[];
  readonly isNamed: boolean;
}

/** Each entry of `devices` that names a port counts, so a port that is named twice carries two rails. */
export async function listPorts({ devices }: Settings, device: Device, localAddress: string): Promise<OwnPorts> {
  const names = devices.filter((choice) => choice.device === device).map(({ name }) => name);
  const ports: DevicePort[] = [];
  for (const name of names) {
    const found = (await device.ports?.list(name, localAddress)) ?? [];
    ports.push(...found.filter((port) => name !== undefined || !ports.some((known) => known.name === port.name)));
  }
  return { ports: ports.slice(0, MAX_PORTS), isNamed: !names.includes(undefined) };
}

export function writePorts({ ports, isNamed }: OwnPorts, localAddress: string): FieldValues {
  const listed = ports.map(({ addresses }) => ({ addresses: addresses.slice(0, MAX_ADDRESSES) }));
  return { ports: listed, isNamed, localAddress };
}

/** For the listening side: the best pairs of ports, each port in one at most. */
export function pairPorts(
  device: Device,
  own: OwnPorts,
  offer: Frame,
  ownAddress: string,
): (PlannedRail & { readonly peerPort: number })[] {
  const peers = offer
    .frames('ports', MAX_PORTS)
    .map((port) => ({ addresses: port.texts('addresses').slice(0, MAX_ADDRESSES) }));
  const addresses = {
    ownAddress,
    peerAddress: offer.text('localAddress'),
    isNamed: own.isNamed && offer.flag('isNamed'),
  };
  const pairs = own.ports.flatMap((port) =>
    peers.flatMap((peer, peerPort) => {
      const match = device.ports?.match(port, peer, addresses);
      return match ? [{ ...match, port, peerPort }] : [];
    }),
  );
  const taken: typeof pairs = [];
  for (const pair of pairs.sort((a, b) => b.affinity - a.affinity)) {
    if (!taken.some(({ port, peerPort }) => port === pair.port || peerPort === pair.peerPort)) taken.push(pair);
  }
  return taken.map(({ port, between, peerPort }) => ({ portName: port.name, between, peerPort }));
}

export function writePlan(plan: ReturnType<typeof pairPorts>): FieldValues {
  return { rails: plan.map(({ peerPort, between }) => ({ port: peerPort, ...between })) };
}

/** Validates the plan on the client, so that the server cannot direct it to arbitrary addresses. */
export function readPlan(device: Device, answer: Frame, own: OwnPorts, maxRails: number): PlannedRail[] {
  const plan = answer.frames('rails', maxRails).map((rail) => {
    const port = own.ports[rail.integer('port', 0, own.ports.length - 1)];
    const between = rail.has('to') ? { from: rail.text('from'), to: rail.text('to') } : undefined;
    if (between && !device.ports?.allows?.(port, between, own.isNamed))
      throw protocolError(`it planned a rail to an address that is not in the subnet of ${port.name}`);
    return { portName: port.name, between };
  });
  if (plan.length === 0) throw protocolError('it has planned no rail');
  return plan;
}
