import { pathToFileURL } from 'node:url';
import { MessageChannel, type MessagePort } from 'node:worker_threads';
import { type Remote, wrap } from 'comlink';
import type { Piscina } from 'piscina';
import { Deferred } from '../../shared/base/deferred.js';
import { messageOf, ShardwireError } from '../../shared/base/errors.js';
import { setImmediate } from '../../shared/base/timers.js';
import { systemError } from '../../shared/native/addon.js';
import { packageFile, requireInPlace } from '../../shared/native/files.js';
import { BUNDLING_ADVICE } from '../../shared/native/system.js';
import type { ShardControl, ShardPlan } from '../../workers/control.js';
import { workerEnv } from './worker-env.js';

/** A shard's worker thread, and the calls to it. It never keeps the process alive by itself. */
export class ShardThread {
  /** Resolves when the thread has exited, for whatever reason. */
  readonly exited: Promise<ShardwireError>;
  private readonly pool: Piscina;
  private readonly messagePort: MessagePort;
  private readonly control: Remote<ShardControl>;
  /** comlink's own promises never settle once the thread is gone. */
  private readonly pending = new Set<(error: ShardwireError) => void>();
  private death: ShardwireError | undefined = undefined;

  constructor(task: ShardPlan) {
    const { port1, port2 } = new MessageChannel();
    this.messagePort = port1;
    this.control = wrap<ShardControl>(port1);
    port1.unref();
    const name = `the worker of the ${task.deviceKind} shard`;
    this.pool = startPool(name);
    let problem: ShardwireError | undefined;
    let started = false;
    const onError = (error: unknown): void => {
      problem ??= started ? crashOf(name, error) : failureToStart(name, error);
      void this.pool.destroy();
    };
    this.pool.on('error', () => undefined);
    this.pool.run({ ...task, controlPort: port2 }, { transferList: [port2] }).then(() => (started = true), onError);

    const exit = new Deferred<ShardwireError>();
    this.exited = exit.promise;
    const onExit = (): void => {
      const death = (this.death = problem ?? new ShardwireError('ERR_INTERNAL', `Cannot go on: ${name} has stopped.`));
      for (const reject of this.pending) reject(death);
      port1.close();
      exit.resolve(death);
    };
    const worker = this.pool.threads.at(0);
    worker?.once('error', onError);
    // Deferred, so that a failure to start is recorded first.
    if (worker) worker.once('exit', () => setImmediate(onExit));
    else setImmediate(onExit);
  }

  get busyMs(): number {
    return this.pool.threads.at(0)?.performance.eventLoopUtilization().active ?? 0;
  }

  /** Rejects if the thread is gone. A call that throws there ends the thread. */
  call<T>(invoke: (control: Remote<ShardControl>) => Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.death) return reject(this.death);
      this.pending.add(reject);
      this.messagePort.ref();
      invoke(this.control).then(
        (result) => {
          this.pending.delete(reject);
          if (this.pending.size === 0) this.messagePort.unref();
          resolve(result);
        },
        () => void this.stop(),
      );
    });
  }

  /** As `call`, but ignores a thread that is gone. */
  async tell(invoke: (control: Remote<ShardControl>) => Promise<void>): Promise<void> {
    await this.call(invoke).catch(() => undefined);
  }

  async stop(): Promise<void> {
    await this.pool.destroy();
    await this.exited;
  }
}

function startPool(name: string): Piscina {
  try {
    const { Piscina: Pool } = requireInPlace('piscina') as { Piscina: typeof Piscina };
    // A pool's first threads get their task at once, and so start even if this thread now blocks. The program's own flags
    // may not suit a worker.
    const pool = new Pool({
      minThreads: 1,
      maxThreads: 1,
      idleTimeout: Infinity,
      atomics: 'disabled',
      recordTiming: false,
      execArgv: [],
      env: workerEnv(),
      filename: pathToFileURL(packageFile('dist/bundle/shard-worker.js')).href,
    });
    // Or piscina would replace a thread that dies.
    pool.options.minThreads = 0;
    return pool;
  } catch (cause) {
    throw failureToStart(name, cause);
  }
}

function crashOf(name: string, cause: unknown): ShardwireError {
  return new ShardwireError('ERR_INTERNAL', `Cannot go on: ${name} has crashed: ${messageOf(cause)}`, { cause });
}

function failureToStart(name: string, cause: unknown): ShardwireError {
  const shortage = /\bE(MFILE|NFILE|NOMEM|AGAIN)\b/.exec(messageOf(cause));
  if (shortage) return systemError('ERR_NO_RESOURCES', `start ${name}`, shortage[0], cause);
  return new ShardwireError('ERR_INTERNAL', `Cannot start ${name}: ${messageOf(cause)}. ${BUNDLING_ADVICE}`, { cause });
}
