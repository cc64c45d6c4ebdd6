import { type LinkId, type LinkFailure, MAX_LINKS } from '../../link/link.js';
import { Block } from '../../memory/block.js';
import { IndexSet } from '../../memory/index-set.js';
import type { Layout } from '../../memory/layout.js';
import { addon } from '../../native/addon.js';
import { AsyncEvent, CompletionField, MAX_AT_ONCE, verbs } from '../../native/verbs.js';
import { Timer } from '../timer.js';
import type { QueueContext } from '../device.js';
import { ControlSockets } from '../control-sockets.js';
import { TIMER_TOKEN, Poller } from '../poller.js';
import { Fault, failureOf } from './failures.js';
import type { VerbsInfo } from './hca-context.js';

const CHANNEL_TOKEN = TIMER_TOKEN + 1;
const EVENTS_TOKEN = TIMER_TOKEN + 2;
/** Polling for completions needs no system call, so a busy shard looks at its descriptors only this often. */
const DESCRIPTORS_EVERY_US = 200;
/** The ids of sends have this bit, and those of receives are their slots. */
export const SEND_ID = 1 << 30;

const enum Word {
  /** How many of the HCA context's two descriptors are in the poller. */
  Watched,
  IsArmed,
  PolledUs,
  /** -errno, once a slot could not be posted again. */
  RepostError,
}

/** Takes work completions and events. `pair` is a queue pair's number. */
export interface CompletionListener {
  onReceived(slot: number, pair: number, length: number, flags: number, key: number): void;
  /** For the signalled send with this id, and all before it on its queue pair. */
  onSent(pair: number, id: number): void;
  onPairFailed(pair: number, statusOrFault: number): void;
  onLastReceiveTaken?(pair: number): void;
  /** Whether all that has come for the link has been delivered. */
  isDrained(link: LinkId): boolean;
}

/** One thread's use of an HCA context: polls the completion queue, arms its channel, and handles async events. */
export class CompletionPoller {
  readonly info: VerbsInfo;
  readonly slots: Block;
  readonly links: IndexSet;
  readonly controlSockets: ControlSockets;
  readonly timer: Timer;
  private readonly epoll: Poller;
  private readonly words: Int32Array;
  private readonly completions = new Int32Array(MAX_AT_ONCE * CompletionField.Width);
  private readonly event = new Int32Array(2);

  constructor(
    layout: Layout,
    private readonly context: QueueContext,
    private readonly listener: CompletionListener,
  ) {
    this.info = context.hca as VerbsInfo;
    this.slots = new Block(verbs().viewSlots(this.info.handle));
    this.links = new IndexSet(layout, MAX_LINKS);
    this.controlSockets = new ControlSockets(layout, context, (link) => listener.isDrained(link));
    this.timer = new Timer(layout, context.timer);
    this.epoll = new Poller(context.poller);
    this.words = layout.words(4);
  }

  /** Returns -errno on failure. */
  attach(link: LinkId, controlSocket: number): number {
    const descriptors = [
      [this.info.channel, CHANNEL_TOKEN],
      [this.info.events, EVENTS_TOKEN],
    ];
    for (const [fd, token] of descriptors.slice(this.words[Word.Watched])) {
      const failure = addon.addToPoller(this.epoll.fd, fd, token, false);
      if (failure < 0) return failure;
      this.words[Word.Watched]++;
    }
    // Events from before the link existed must not fail it.
    this.takeEvents();
    const result = this.controlSockets.attach(link, controlSocket);
    if (result === 0) this.links.add(link);
    return result;
  }

  detach(link: LinkId): void {
    this.controlSockets.detach(link);
    this.links.delete(link);
  }

  /** Returns how many completions there were. Fewer than MAX_AT_ONCE have emptied the queue. */
  poll(now: number, signalled: boolean): number {
    const { completions, listener, words } = this;
    if (signalled || Math.abs((now - words[Word.PolledUs]) | 0) >= DESCRIPTORS_EVERY_US) {
      words[Word.PolledUs] = now;
      this.pollDescriptors();
    }
    const count = verbs().poll(this.info.handle, completions);
    if (count < 0 || words[Word.RepostError]) this.break(Fault.AdapterBroken, words[Word.RepostError] || count);
    for (let at = 0; at < count * CompletionField.Width; at += CompletionField.Width) {
      const id = completions[at + CompletionField.Id];
      const pair = completions[at + CompletionField.Pair];
      const status = completions[at + CompletionField.Status];
      if (status !== 0) {
        if (!(id & SEND_ID)) this.repost(id);
        listener.onPairFailed(pair, status);
      } else if (id & SEND_ID) {
        listener.onSent(pair, id & ~SEND_ID);
      } else {
        const length = completions[at + CompletionField.Length];
        listener.onReceived(
          id,
          pair,
          length,
          completions[at + CompletionField.Flags],
          completions[at + CompletionField.Key],
        );
      }
    }
    return Math.max(count, 0);
  }

  repost(slot: number): void {
    const result = verbs().postReceive(this.info.handle, slot);
    if (result < 0) this.words[Word.RepostError] = result;
  }

  /**
   * Arms the completion queue. False if it was not armed before: a completion just before that wakes nobody, so another
   * round must follow.
   */
  rest(): boolean {
    if (this.words[Word.IsArmed]) return true;
    this.words[Word.IsArmed] = 1;
    const result = verbs().arm(this.info.handle);
    if (result < 0) this.break(Fault.AdapterBroken, result);
    return false;
  }

  /** Fails every link. New links get another HCA context. */
  break(statusOrFault: number, result = 0): void {
    Atomics.store(this.info.isBroken, 0, 1);
    this.failAll(failureOf(statusOrFault, result));
  }

  private failAll(failure: LinkFailure): void {
    while (this.links.size > 0) this.context.completions.lost(this.links.at(0), failure);
  }

  private pollDescriptors(): void {
    const { epoll } = this;
    for (let index = 0, count = epoll.poll(); index < count; index++) {
      const token = epoll.linkAt(index);
      if (token === TIMER_TOKEN) {
        this.timer.onExpired();
      } else if (token === CHANNEL_TOKEN) {
        verbs().takeWakeUps(this.info.handle);
        this.words[Word.IsArmed] = 0;
      } else if (token === EVENTS_TOKEN) {
        this.takeEvents();
      } else if (this.links.has(token - MAX_LINKS)) {
        this.controlSockets.onEvent(token, epoll.flagsAt(index));
      }
    }
  }

  private takeEvents(): void {
    while (verbs().takeEvent(this.info.handle, this.event)) this.onEvent(this.event[0], this.event[1]);
  }

  private onEvent(event: AsyncEvent, subject: number): void {
    switch (event) {
      case AsyncEvent.PortError:
      case AsyncEvent.LidChange:
        if (subject === this.info.port)
          this.failAll(failureOf(event === AsyncEvent.PortError ? Fault.PortDown : Fault.Renumbered));
        return;
      case AsyncEvent.PairFatal:
      case AsyncEvent.PairRequestError:
      case AsyncEvent.PairAccessError:
        return this.listener.onPairFailed(subject, Fault.PairBroken);
      case AsyncEvent.LastReceiveTaken:
        return this.listener.onLastReceiveTaken?.(subject);
      case AsyncEvent.DeviceFatal:
      case AsyncEvent.CompletionQueueError:
      case AsyncEvent.ReceiveQueueError:
        return this.break(Fault.AdapterBroken);
    }
  }
}
