import type { Patience } from '../../link/heartbeat.js';
import { type LinkId, MAX_LINKS, type Pipe } from '../../link/link.js';
import { elapsedUs } from '../../link/time.js';
import type { Block } from '../../memory/block.js';
import type { Layout } from '../../memory/layout.js';
import type { FragmentId } from '../../memory/pool.js';
import { addon, PollFlag } from '../../native/addon.js';
import { Alarm } from '../alarm.js';
import type { Endpoint, Queue, QueueContext } from '../device.js';
import { ALARM_TOKEN, Poller } from '../poller.js';
import type { SocketProtocol } from './protocol.js';
import { SocketReceiver } from './receiver.js';
import { SocketTransmitter } from './transmitter.js';

/** While rounds read only the talker's socket, the others wait no longer than this. */
const LONGEST_UNASKED_US = 50;

/** Links that are each a kernel socket of a reliable protocol. */
export class SocketQueue implements Queue {
  readonly transmitter: SocketTransmitter;
  private readonly receiver: SocketReceiver;
  private readonly sockets: Int32Array;
  private readonly poller: Poller;
  private readonly alarm: Alarm;
  private askedAllUs = 0;
  /** The talker's next message is then furthest away, so asking the poller delays it least. */
  private hasJustRead = false;

  constructor(
    layout: Layout,
    private readonly context: QueueContext,
    private readonly protocol: SocketProtocol,
  ) {
    this.sockets = layout.words(MAX_LINKS);
    this.transmitter = new SocketTransmitter(layout, context, protocol, this.sockets, (link, loss) =>
      this.receiver.fail(link, loss),
    );
    this.receiver = new SocketReceiver(layout, context, protocol, this.sockets);
    this.poller = new Poller(context.poller);
    this.alarm = new Alarm(layout, context.alarm);
  }

  attach(link: LinkId, { socket }: Endpoint, patience: Patience): number {
    this.sockets[link] = socket;
    this.transmitter.attach(link, patience);
    this.receiver.attach(link, patience);
    this.protocol.attach?.(link, socket, patience);
    return addon.addToPoller(this.poller.fd, socket, link, true);
  }

  detach(link: LinkId): void {
    addon.removeFromPoller(this.poller.fd, this.sockets[link]);
    this.protocol.shutdown(this.sockets[link], true);
    this.transmitter.detach(link);
    this.receiver.detach(link);
  }

  blockOf(_link: LinkId, fragment: FragmentId): Block {
    return this.context.pool.blockOf(fragment);
  }

  poll(now: number, signalled: boolean): number {
    const { receiver } = this;
    const asksAll = signalled || this.hasJustRead || elapsedUs(now, this.askedAllUs) >= LONGEST_UNASKED_US;
    const work = asksAll || !receiver.hasTalker ? this.askAll(now) : receiver.tryTalker();
    this.hasJustRead = work > 0;
    return work;
  }

  releaseStalled(): number {
    return this.receiver.releaseStalled();
  }

  pulse(link: LinkId, mark: number): boolean {
    return this.transmitter.pulse(link, mark);
  }

  solicit(link: LinkId, mark: number): void {
    this.transmitter.pulse(link, mark, true);
  }

  finish(link: LinkId): void {
    this.transmitter.finish(link);
  }

  rest(now: number): boolean {
    const { transmitter, receiver } = this;
    const idleUs = Math.min(transmitter.backoff.idleUs(now), receiver.backoff.idleUs(now));
    return transmitter.isIdle && this.alarm.ringWithin(idleUs, now);
  }

  pendingErrorOf(link: LinkId): number {
    return this.transmitter.backoff.errorOf(link) || this.receiver.backoff.errorOf(link);
  }

  pipeOf(link: LinkId): Pipe | undefined {
    return this.protocol.pipeOf(this.sockets[link]);
  }

  private askAll(now: number): number {
    const { poller } = this;
    this.askedAllUs = now;
    this.transmitter.backoff.retryDue(now);
    this.receiver.beforePoll(now);
    const count = poller.poll();
    for (let index = 0; index < count; index++) {
      const link = poller.linkAt(index);
      if (link === ALARM_TOKEN) {
        this.alarm.onRung();
        continue;
      }
      const flags = poller.flagsAt(index);
      if (flags & PollFlag.Writable) this.transmitter.onWritable(link);
      if (flags & PollFlag.Readable) this.receiver.onReadable(link, flags);
    }
    return this.receiver.receive();
  }
}
