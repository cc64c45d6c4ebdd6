import { protocolError } from '../base/errors.js';
import { messageBytesAt, RECORD_HEADER_BYTES, recordBytes } from '../wire/record.js';
import type { Traffic } from './api.js';

/** Follows a stream's records as they arrive, whether or not anyone reads them: it checks and counts them. */
export class RecordScanner {
  /** Of the record that is incomplete: how much has arrived. 0 between records. */
  arrivedBytes = 0;
  messageBytes = 0;

  constructor(
    private readonly maxMessageBytes: number,
    private readonly traffic: Traffic,
  ) {}

  scan(words: Int32Array, offset: number, end: number): void {
    let messages = 0;
    let totalBytes = 0;
    let start = offset - this.arrivedBytes;
    let messageBytes = this.messageBytes;
    while (start < end) {
      if (start >= offset) messageBytes = this.check(messageBytesAt(words, start));
      const next = start + recordBytes(messageBytes);
      if (next > end) break;
      messages++;
      totalBytes += messageBytes;
      start = next;
    }
    this.arrivedBytes = end - start;
    this.messageBytes = messageBytes;
    this.traffic.messagesReceived += messages;
    this.traffic.bytesReceived += totalBytes;
  }

  /** For the start of a message that has come another way. */
  skip(messageBytes: number, byteCount: number): void {
    this.messageBytes = messageBytes;
    this.arrivedBytes = RECORD_HEADER_BYTES + byteCount;
  }

  check(messageBytes: number): number {
    if (messageBytes <= this.maxMessageBytes) return messageBytes;
    throw protocolError(`it began a message of ${messageBytes} bytes, over the limit of ${this.maxMessageBytes}`);
  }
}
