// What one thread does in the one-sided benchmark. As a worker's entry, it does that on request.
import { parentPort, workerData } from 'node:worker_threads';
import { attach, type Channel, type ChannelHandle } from 'shardwire';
import { Payloads } from '../payloads.js';

export const PIECE_BYTES = 1 << 20;
/** Each thread has a part of the region with a place for every operation that it keeps in flight. */
export const IN_FLIGHT = 4;
export const BATCH_PIECES = 64;
/** As many go in place of one piece. */
export const SMALL_PER_PIECE = 4096;

export type Way = 'copy' | 'send' | 'send small' | 'put' | 'get';
export type Mover = (way: Way) => Promise<unknown>;

export interface MoverData {
  readonly handle: ChannelHandle;
  readonly key: Uint8Array;
  readonly index: number;
}

export async function createMover(channel: Channel, key: Uint8Array, index: number): Promise<Mover> {
  const remote = await channel.openRegion(key);
  const stream = channel.stream(1 + index);
  const small = new Payloads(64).next();
  const piece = new Payloads(PIECE_BYTES).next();
  const into = new Uint8Array(PIECE_BYTES);
  const local = new Uint8Array(IN_FLIGHT * PIECE_BYTES);
  const offsetOf = (place: number): number => (index * IN_FLIGHT + place) * PIECE_BYTES;
  const steps: Record<Way, (place: number) => unknown> = {
    copy: (place) => local.set(piece, place * PIECE_BYTES),
    send: () => stream.write(piece),
    'send small': async () => {
      for (let count = 0; count < SMALL_PER_PIECE; count++) if (!stream.send(small)) await stream.drain();
    },
    put: (place) => remote.put(offsetOf(place), piece),
    get: (place) => remote.get(offsetOf(place), into),
  };
  const repeat = async (way: Way, place: number): Promise<void> => {
    for (let count = 0; count < BATCH_PIECES / IN_FLIGHT; count++) await steps[way](place);
  };
  return async (way) => {
    await Promise.all(Array.from({ length: IN_FLIGHT }, (_, place) => repeat(way, place)));
    if (way.startsWith('send')) await stream.flush();
    if (way === 'get' && Buffer.compare(into, piece) !== 0) throw new Error('A get differs from the put before it.');
  };
}

if (parentPort) {
  const port = parentPort;
  const { handle, key, index } = workerData as MoverData;
  const move = await createMover(attach(handle), key, index);
  port.on('message', (way: Way) => void move(way).then(() => port.postMessage('done')));
}
