import { outsideCallersContext } from '../base/async-context.js';
import { elapsedUs } from '../link/time.js';
import type { Doorbell } from '../memory/doorbell.js';
import { addon, checked, type Loop } from '../native/addon.js';
import { IdleStrategy } from './idle-strategy.js';
import { SpinCredit } from './spin-credit.js';

/** A spin returns to the addon this often, which looks at what else libuv has to do. */
const MAX_TURN_US = 200;

export interface Duty {
  /** How long to keep polling after the last work. */
  readonly spinUs: number;
  /** `readable` is the descriptor that woke the thread, or -1. */
  beginTurn?(readable: number): void;
  /** Returns how much it did. */
  work(now: number): number;
  /** Called with the doorbell armed. False if the thread must not sleep yet. */
  rest(now: number): boolean;
}

/** Runs a duty on this thread's event loop: work while there is any, spin a little, then sleep. */
export class DutyCycle {
  private readonly loop: Loop;
  private readonly idleStrategy = new IdleStrategy();
  private readonly spinCredit = new SpinCredit();
  /** It has looked in vain since its last work, and has not given up. */
  private isSpinning = false;
  private running = false;
  private worked = false;
  /** The last turn found no work, and yet could not sleep. */
  private wasKeptAwake = false;
  private lastWorkUs = 0;

  constructor(
    private readonly duty: Duty,
    private readonly doorbell: Doorbell,
  ) {
    this.loop = outsideCallersContext(() => new addon.Loop((readable, hurried) => this.turn(readable, hurried)));
    this.watch(doorbell.fd);
    doorbell.arm();
  }

  /** Has a turn follow soon, as if there had been work. */
  kick(): void {
    this.worked = true;
    if (this.running) return;
    this.running = true;
    this.loop.kick();
  }

  watch(fd: number): void {
    checked(this.loop.watch(fd), 'watch a descriptor');
  }

  unwatch(fd: number): void {
    this.loop.unwatch(fd);
  }

  keepAlive(alive: boolean): void {
    this.loop.keepAlive(alive);
  }

  close(): void {
    this.loop.close();
  }

  /** Returns after any work, so that promises run. True asks for another turn. */
  private turn(readable: number, hurried: boolean): boolean {
    const { duty, doorbell, idleStrategy, spinCredit, wasKeptAwake } = this;
    this.wasKeptAwake = false;
    this.running = true;
    doorbell.disarm();
    if (readable === doorbell.fd) addon.clearDoorbell(readable);
    duty.beginTurn?.(readable);

    if (this.worked && readable < 0 && !hurried) idleStrategy.letPeerAnswer();
    const start = addon.nowUs();
    const followsWork = this.worked;
    if (followsWork) this.lastWorkUs = start;
    this.worked = false;
    let now = start;
    let offeredUs = this.lastWorkUs;
    for (; ; now = addon.nowUs()) {
      if (duty.work(now) > 0) {
        if (this.isSpinning) spinCredit.onWorkFound();
        this.isSpinning = false;
        return (this.worked = true);
      }
      const { spinUs } = duty;
      this.isSpinning ||= followsWork && spinUs > 0;
      const idleUs = elapsedUs(now, this.lastWorkUs);
      if (idleUs >= spinUs || !spinCredit.allowsSpin || idleStrategy.forbidsSpinning(now, idleUs)) break;
      if (hurried || elapsedUs(now, start) >= MAX_TURN_US) return true;
      if (idleStrategy.isDue(now, offeredUs)) offeredUs = idleStrategy.yieldCore();
    }

    if (this.isSpinning) spinCredit.onGivenUp();
    this.isSpinning = false;
    idleStrategy.beforeSleep();
    doorbell.arm();
    this.running = this.wasKeptAwake = !duty.rest(now) || this.worked;
    // Once may be for a message that has just come. Twice is a wait for another thread, which may need this core.
    if (this.running && wasKeptAwake) addon.yieldCore();
    return this.running;
  }
}
