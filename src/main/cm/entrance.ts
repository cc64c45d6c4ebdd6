import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import { ShardwireError } from '../../shared/base/errors.js';
import type { Device, Reception } from '../../shared/devices/device.js';
import type { Manager } from './agreement.js';
import { descriptorOf } from './conversation.js';

const BACKLOG = 4096;
/** A number that is free for TCP may be taken for another protocol. */
const PORTS_TRIED = 16;

/** One listening socket, and each device's part in it. */
export class Entrance {
  readonly receptions = new Map<Device, Reception>();
  private readonly server;

  constructor(
    private readonly manager: Manager,
    /** It is on another address than the one that the application gave, and takes no new connections. */
    readonly isForRails: boolean,
    onSocket: (socket: Socket, entrance: Entrance) => void,
  ) {
    this.server = createServer((socket) => onSocket(socket, this));
  }

  get address(): AddressInfo {
    return this.server.address() as AddressInfo;
  }

  async open(host: string, port: number): Promise<void> {
    for (let tried = 1; ; tried++) {
      await once(this.server.listen({ host, port, backlog: BACKLOG, exclusive: true }), 'listening');
      try {
        this.openReceptions();
        break;
      } catch (error) {
        this.closeReceptions();
        await once(this.server.close(), 'close');
        const isTaken = error instanceof ShardwireError && error.code === 'ERR_ADDRESS_IN_USE';
        if (!isTaken || port !== 0 || tried === PORTS_TRIED) throw error;
      }
    }
    // A failed accept, for lack of descriptors say, concerns that client alone.
    this.server.on('error', () => undefined);
  }

  stopAccepting(): void {
    this.server.close();
  }

  /** Call it when no handshake is under way. */
  closeReceptions(): void {
    for (const reception of this.receptions.values()) reception.close?.();
    this.receptions.clear();
  }

  private openReceptions(): void {
    const { settings, shards } = this.manager;
    for (const device of new Set(settings.devices.map((choice) => choice.device))) {
      this.receptions.set(device, device.listen(descriptorOf(this.server), shards.drops));
    }
  }
}
