// Paths between simulated hosts, in virtual microseconds. All chance comes from one seed.

/** A 32-bit SplitMix. */
export function randomFrom(seed) {
  let state = seed | 0;
  const next = () => {
    let mixed = (state = (state + 0x9e3779b9) | 0);
    mixed = Math.imul(mixed ^ (mixed >>> 16), 0x21f0aaad);
    mixed = Math.imul(mixed ^ (mixed >>> 15), 0x735a2d97);
    return ((mixed ^ (mixed >>> 15)) >>> 0) / 2 ** 32;
  };
  next.below = (limit) => Math.floor(next() * limit);
  next.pick = (...choices) => choices[next.below(choices.length)];
  return next;
}

/** Events in the order of their times, and of their scheduling where those are equal. */
export class Clock {
  now = 0;
  #heap = [];
  #scheduled = 0;

  get isIdle() {
    return this.#heap.length === 0;
  }

  at(time, action) {
    const heap = this.#heap;
    const event = { time, order: this.#scheduled++, action };
    let index = heap.length;
    for (; index > 0 && isBefore(event, heap[(index - 1) >> 1]); index = (index - 1) >> 1) {
      heap[index] = heap[(index - 1) >> 1];
    }
    heap[index] = event;
  }

  /** Until `time`, or until `isDone()` or nothing is left to happen. */
  run(time, isDone = () => false) {
    while (!this.isIdle && !isDone()) {
      if (this.#heap[0].time > time) return void (this.now = time);
      const event = this.#takeFirst();
      this.now = event.time;
      event.action();
    }
  }

  #takeFirst() {
    const heap = this.#heap;
    const [first] = heap;
    const last = heap.pop();
    let index = 0;
    for (let child = 1; child < heap.length; index = child, child = 2 * child + 1) {
      if (child + 1 < heap.length && isBefore(heap[child + 1], heap[child])) child++;
      if (!isBefore(heap[child], last)) break;
      heap[index] = heap[child];
    }
    if (heap.length > 0) heap[index] = last;
    return first;
  }
}

const isBefore = (a, b) => a.time < b.time || (a.time === b.time && a.order < b.order);

/** Of IPv4 and UDP. */
const HEADER_BYTES = 28;

/** One direction. Its settings may be changed while it runs. */
export class Path {
  delayUs = 500;
  /** A share of the datagrams is late by up to `reorderUs`. */
  reordering = 0;
  reorderUs = 0;
  /** The share that is lost, in bursts of this mean length. */
  loss = 0;
  burst = 1;
  duplication = 0;
  mtu = 1500;
  /** The bottleneck, with a queue that drops what does not fit. */
  bitsPerSecond = Infinity;
  queueBytes = Infinity;
  /** Sees each datagram first, and drops it by returning true. */
  intercept = () => false;

  datagrams = 0;
  overflows = 0;
  #freeUs = 0;
  #isLosing = false;

  constructor(clock, random, settings) {
    Object.assign(this, { clock, random }, settings);
  }

  carry(datagram, deliver) {
    const { clock, random } = this;
    const size = datagram.length + HEADER_BYTES;
    this.datagrams++;
    if (this.intercept(datagram) || size > this.mtu || this.#loses()) return;
    const bytesPerUs = this.bitsPerSecond / 8e6;
    const waitUs = Math.max(this.#freeUs - clock.now, 0);
    if (waitUs > 0 && waitUs * bytesPerUs + size > this.queueBytes) return void this.overflows++;
    this.#freeUs = clock.now + waitUs + size / bytesPerUs;
    do {
      const lateUs = random() < this.reordering ? random() * this.reorderUs : 0;
      clock.at(this.#freeUs + this.delayUs + lateUs, deliver);
    } while (random() < this.duplication);
  }

  /** Gilbert's model of two states. */
  #loses() {
    const { loss, burst } = this;
    if (burst === 1) return this.random() < loss;
    const chance = this.#isLosing ? 1 - 1 / burst : loss / (burst * (1 - loss));
    return (this.#isLosing = this.random() < chance);
  }
}
