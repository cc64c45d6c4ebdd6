/** Each side's private data. */
export const PROTOCOL_ID = Buffer.from('shardwire perf 1');
export const MAX_PERF_MESSAGE_BYTES = 64 * 2 ** 20;

export const enum PerfStream {
  /** Each message comes back. */
  Echo,
  /** An empty message is answered with the number of bytes since the last one, in decimal. */
  Sink,
}
