import { throwLater } from '../base/errors.js';
import { queueMicrotask } from '../base/timers.js';
import type { Stream } from './api.js';

/** Hands the streams that the peer opens to the application, and keeps them until it has a handler. */
export class Announcer<T> {
  readonly waiting = new Set<T>();
  handler: ((stream: Stream) => void) | undefined = undefined;

  constructor(private readonly present: (item: T) => Stream) {}

  setHandler(handler: (stream: Stream) => void): void {
    this.handler = handler;
    if (this.waiting.size > 0) queueMicrotask(() => this.announce());
  }

  add(item: T): void {
    this.waiting.add(item);
    this.announce();
  }

  announce(): void {
    for (const item of this.waiting) {
      const { handler } = this;
      if (!handler) return;
      this.waiting.delete(item);
      const stream = this.present(item);
      try {
        handler(stream);
      } catch (thrown) {
        throwLater(thrown);
      }
    }
  }
}
