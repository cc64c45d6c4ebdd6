// Publishes events to node:diagnostics_channel, and to stderr under NODE_DEBUG=shardwire.
import { type Channel, channel } from 'node:diagnostics_channel';
import { debug } from '../shared/base/debug.js';
import type { ShardwireError } from '../shared/base/errors.js';
import type { Connection, DiagnosticEvents } from './api.js';

/** Held here, since Node collects a channel that nothing references. */
const channels: Partial<Record<keyof DiagnosticEvents, Channel>> = {};

function publish<Name extends keyof DiagnosticEvents>(name: Name, message: DiagnosticEvents[Name]): void {
  (channels[name] ??= channel(name)).publish(message);
}

export function publishConnect(address: string, outcome: Promise<unknown>): void {
  debug('connecting to %s', address);
  publish('shardwire:connect:start', { address });
  outcome.catch((thrown: unknown) => {
    const error = thrown as Error;
    debug('cannot connect to %s: %s', address, error.message);
    publish('shardwire:connect:error', { address, error });
  });
}

export function publishRefusal(remoteAddress: string, error: ShardwireError): void {
  debug('turned %s away with %s: %j', remoteAddress, error.code, error.message);
  publish('shardwire:accept:error', { remoteAddress, error });
}

export function publishOpen(connection: Connection, isConnectingSide: boolean): void {
  const { remoteAddress, device, skipped } = connection;
  for (const skip of skipped) debug('passed over %s: %j', skip.device, skip.reason);
  debug('%s %s over %s', isConnectingSide ? 'connected to' : 'accepted', remoteAddress, device);
  publish('shardwire:connection:open', { connection, isConnectingSide });
}

export function publishClose(connection: Connection, error: ShardwireError | undefined): void {
  const outcome = error ? `failed with ${error.code}: ${error.message}` : 'closed cleanly';
  debug('the %s connection with %s has %s', connection.device, connection.remoteAddress, outcome);
  publish('shardwire:connection:close', { connection, error });
}
