import type { EngineOptions } from 'shardwire';

/** A way to move messages between two processes. `host` is the server's address, if that is not on loopback. */
export type Contender = { readonly host?: string } & (
  | ({ readonly library: 'shardwire'; readonly device?: string } & Pick<EngineOptions, 'progress' | 'rails'>)
  | { readonly library: 'node:net'; readonly socket: 'unix' | 'tcp' }
  | { readonly library: 'udx-native' }
);

/** The message is valid until the handler returns. */
export type Handler = (message: Uint8Array) => void;

export interface Pipe {
  /** The device or kind of socket in use. */
  readonly medium: string;
  /** False asks to wait for `drain`. The message is not changed afterwards. */
  send(message: Uint8Array): boolean;
  drain(): Promise<unknown>;
}

export interface Library {
  listen(onMessage: Handler): Promise<{ address: string; pipe: Promise<Pipe> }>;
  connect(address: string, onMessage: Handler): Promise<Pipe>;
  /** Opens or closes connections like the first, until there are that many beside it. They stay idle. */
  crowd?(count: number): Promise<void>;
}
