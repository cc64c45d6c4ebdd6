import { messageOf, ShardwireError } from '../base/errors.js';

/** Holds what `send` has copied for one stream to `maxQueuedBytes`, beyond the largest message among it. */
export class QueueLimit {
  private largestMessageBytes = 0;

  constructor(
    private readonly id: number,
    private readonly maxQueuedBytes: number,
  ) {}

  /** Returns the error, if adding `byteCount` bytes of a message would go past the limit. */
  check(copiedBytes: number, byteCount: number, messageBytes: number): ShardwireError | undefined {
    this.largestMessageBytes = Math.max(copiedBytes > 0 ? this.largestMessageBytes : 0, messageBytes);
    if (copiedBytes === 0 || copiedBytes + byteCount - this.largestMessageBytes <= this.maxQueuedBytes)
      return undefined;
    const problem = `Stream ${this.id} has queued more than maxQueuedBytes (${this.maxQueuedBytes}).`;
    return new ShardwireError('ERR_QUEUE_FULL', `${problem} Wait for drain() when send() returns false.`);
  }
}

export function cannotQueue(id: number, byteCount: number, cause: unknown): ShardwireError {
  const problem = `Cannot queue ${byteCount} bytes on stream ${id}: ${messageOf(cause)}.`;
  return new ShardwireError('ERR_NO_RESOURCES', problem, { cause });
}
