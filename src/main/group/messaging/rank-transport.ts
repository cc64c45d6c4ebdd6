import type { Deadline } from '../../../shared/base/deadline.js';

/** The way to one rank. */
export interface RankTransport {
  readonly isOpen: boolean;
  /** Resolves when it has been open, which it may no longer be. */
  open(): Promise<void>;
  /** Needs `isOpen`. False if the way closed first, and nothing of the message will arrive. */
  write(stream: number, parts: readonly Uint8Array[], deadline: Deadline | undefined): Promise<boolean>;
}

export type OnMessage = (stream: number, message: Buffer) => void;

/** A rank's way to itself. */
export function loopback(onMessage: OnMessage): RankTransport {
  return {
    isOpen: true,
    open: () => Promise.resolve(),
    write: (stream, parts) =>
      new Promise((resolve) => {
        onMessage(stream, Buffer.concat(parts));
        resolve(true);
      }),
  };
}
