import threads from 'node:worker_threads';

/** Bun's throws. There a transfer detaches the buffer, which its users must expect on Node before 24 too. */
export const markAsUntransferable: (buffer: ArrayBufferLike) => void =
  'bun' in process.versions ? () => undefined : threads.markAsUntransferable;
