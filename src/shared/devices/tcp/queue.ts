import { type LinkId, MAX_LINKS } from '../../link/link.js';
import type { Block } from '../../memory/block.js';
import type { Layout } from '../../memory/layout.js';
import type { FragmentId } from '../../memory/pool.js';
import { addon, PollFlag } from '../../native/addon.js';
import type { Endpoint, Queue, QueueContext } from '../device.js';
import { Poller } from '../poller.js';
import { TcpReceiver } from './receiver.js';
import { TcpTransmitter } from './transmitter.js';

export class TcpQueue implements Queue {
  readonly transmitter: TcpTransmitter;
  private readonly receiver: TcpReceiver;
  private readonly sockets: Int32Array;
  private readonly poller: Poller;

  constructor(
    layout: Layout,
    private readonly context: QueueContext,
  ) {
    this.sockets = layout.words(MAX_LINKS);
    this.transmitter = new TcpTransmitter(layout, context, this.sockets);
    this.receiver = new TcpReceiver(layout, context, this.sockets);
    this.poller = new Poller(context.poller);
  }

  attach(link: LinkId, { socket }: Endpoint): number {
    this.sockets[link] = socket;
    return addon.addToPoller(this.poller.fd, socket, link, true);
  }

  detach(link: LinkId): void {
    this.poller.hangUp(this.sockets[link]);
    this.transmitter.detach(link);
    this.receiver.detach(link);
  }

  blockOf(_link: LinkId, fragment: FragmentId): Block {
    return this.context.pool.blockOf(fragment);
  }

  poll(): number {
    const { poller } = this;
    const count = poller.poll();
    for (let index = 0; index < count; index++) {
      const link = poller.linkAt(index);
      const flags = poller.flagsAt(index);
      if (flags & PollFlag.Writable) this.transmitter.onWritable(link);
      if (flags & PollFlag.Readable) this.receiver.onReadable(link, flags);
    }
    return this.receiver.receive();
  }

  pulse(link: LinkId, mark: number): boolean {
    return this.transmitter.pulse(link, mark);
  }

  finish(link: LinkId): void {
    this.transmitter.finish(link);
  }

  rest(): boolean {
    return this.transmitter.isIdle;
  }
}
