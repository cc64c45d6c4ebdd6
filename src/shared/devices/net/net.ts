// The devices of an engine without the addon. Their links are `NetLink`s, and have no shard.
import { needsAddon } from '../../native/addon.js';
import { type Device, type Endpoint, type LinkSetup, NO_SOCKET } from '../device.js';
import { checkInterface } from '../network-interface.js';

/** tcp goes on with the handshake's socket as node:net has it. Any other device says why it cannot serve. */
export function withoutAddon(device: Device): Device {
  const refuse = (what: string) => (): never => {
    throw needsAddon(what);
  };
  const check = device.takesSocket ? checkInterface : refuse(device.kind);
  const begin = (setup: LinkSetup): { fields: Record<string, never>; complete: () => Endpoint; close: () => void } => {
    check(setup);
    const complete = (): Endpoint => {
      const netSocket = setup.takeSocket();
      return { socket: NO_SOCKET, mappings: [], netSocket, release: () => Promise.resolve(void netSocket.destroy()) };
    };
    return { fields: {}, complete, close: () => undefined };
  };
  return {
    ...device,
    bindsPort: false,
    ports: device.ports && { list: refuse('A rail'), match: () => undefined },
    offer: begin,
    listen: () => ({ answer: begin }),
  };
}
