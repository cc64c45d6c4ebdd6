import type { Deadline } from '../../../shared/base/deadline.js';

/** Carries messages to one rank: a connection, or a loopback to this rank itself. */
export interface RankTransport {
  readonly isOpen: boolean;
  /** Resolves once it has opened. It may have closed again by then. */
  open(): Promise<void>;
  /** Needs `isOpen`. False if the transport closed first, and nothing of the message will arrive. */
  write(stream: number, parts: readonly Uint8Array[], deadline: Deadline | undefined): Promise<boolean>;
}

export type OnMessage = (stream: number, message: Buffer) => void;

/** A rank's transport to itself. */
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
