import { Block } from '../../memory/block.js';
import { addon, checked } from '../../native/addon.js';
import { Flag, type Identity, Segment, Size } from '../../wire/segment.js';
import type { Endpoint } from '../device.js';
import { openLifeline } from '../lifelines.js';

export type UdpEndpoint = Endpoint & { readonly lifeline: number; readonly identity: Identity };

/** Its socket is neither bound nor connected yet. */
export function openEndpoint(handshakeSocket: number, identity: Identity): UdpEndpoint {
  const lifeline = openLifeline({ socket: handshakeSocket });
  try {
    return {
      socket: checked(addon.createDatagrams(lifeline), 'create a UDP socket'),
      mappings: [],
      lifeline,
      identity,
    };
  } catch (error) {
    addon.close(lifeline);
    throw error;
  }
}

const greeting = new Block(new ArrayBuffer(Size.BaseSegment));
const WHOLE = Int32Array.of(0, Size.BaseSegment);

/** A Knock or a Welcome has the size that every path must carry, and so tests for that. Returns -errno on failure. */
export function greet({ socket, identity }: UdpEndpoint, flag: Flag): number {
  const segment = new Segment(greeting.words).begin(identity.tokenLow, identity.tokenHigh, identity.generation);
  segment.addFlags(flag | Flag.Padded);
  segment.grow(Size.BaseSegment);
  return addon.send(socket, greeting.bytes, WHOLE, 1);
}
