import { debuglog } from 'node:util';

/** Writes to stderr under NODE_DEBUG=shardwire. */
export const debug = debuglog('shardwire');
