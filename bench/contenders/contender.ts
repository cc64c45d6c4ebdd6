import { createRequire } from 'node:module';
import { resolve } from 'node:path';
import type * as Shardwire from 'shardwire';
import type { EngineOptions } from 'shardwire';

/** A way to move messages between two processes. `host` is the server's address; without it they use a Unix socket. */
export type Contender = { readonly host?: string } & (
  | ({
      readonly library: 'shardwire';
      readonly device?: string;
      readonly receiver?: 'onMessage' | 'for await';
      /** Without it, only messages over 1 MiB go by `write`. */
      readonly sender?: 'write';
      /** The folder of another build. */
      readonly build?: string;
      /** The side that uses its connection from an attached thread. */
      readonly attached?: 'client' | 'server';
      /** Both sides also have a shared connection, which stays idle. */
      readonly besideShared?: boolean;
      /** Without it there is no secret, and data goes in the clear. */
      readonly encrypted?: boolean;
      readonly withoutAddon?: boolean;
    } & Pick<EngineOptions, 'progress' | 'rails'>)
  | { readonly library: 'tuned node:net' | 'ordinary node:net' | 'zeromq' | 'ws' | 'grpc-js' | 'udx-native' }
  | { readonly library: 'tuned node:tls' | 'child_process' }
);

/** The message is valid until the handler returns. */
export type Handler = (message: Uint8Array) => void;

export interface Sending {
  /** False asks to wait for `drain`. The message is not changed afterwards. */
  send(message: Uint8Array): boolean;
  drain(): Promise<unknown>;
}

export interface Pipe extends Sending {
  /** The device or kind of socket in use. */
  readonly medium: string;
  /** A second stream of the same connection, where a library has those. */
  openSecond?(): Sending;
  close?(): Promise<void>;
}

/** Called with each new pipe, before its first message. */
export type Accept = (pipe: Pipe) => Handler;

export interface Library {
  /** Returns the address. */
  listen(accept: Accept): Promise<string>;
  connect(address: string, onMessage: Handler): Promise<Pipe>;
}

/** Calls that carry text. An answer is text too, or its bytes. */
export interface CallLibrary {
  /** Returns the address. */
  listen(answer: (request: string) => string): Promise<string>;
  connect(address: string): Promise<(request: string) => Promise<Buffer | string>>;
}

/** One process sends each message to all that have subscribed. */
export interface PublishLibrary {
  listen(): Promise<Sending & { readonly address: string }>;
  subscribe(address: string, onMessage: Handler): Promise<unknown>;
}

/** From bench/peers, where `npm run bench` installs them. Their types are written out here, so the rest builds without. */
export const requirePeer = createRequire(new URL('../../peers/', import.meta.url));

export function importBuild(folder: string | undefined): Promise<typeof Shardwire> {
  return import(folder ? resolve(folder, 'dist/bundle/index.js') : 'shardwire') as Promise<typeof Shardwire>;
}
