import { fstatSync } from 'node:fs';
import { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { messageOf, ShardwireError } from '../../../shared/base/errors.js';
import { pmiError, type PmiFields, readPmiLine, writePmiLine } from '../../../shared/wire/pmi.js';

const KEY = 'shardwire-port';

/**
 * Rank 0 gives `value`, and every rank gets it. The launcher's socket is then finalized and closed, so that the
 * launcher reports no error however the process exits later. This therefore works once per process.
 */
export async function shareOverPmi(fd: number, value: string | undefined, signal: AbortSignal): Promise<string> {
  return await runPmiExchange(openSocket(fd, signal), value, signal);
}

export async function runPmiExchange(socket: Duplex, value: string | undefined, signal: AbortSignal): Promise<string> {
  const chunks = socket[Symbol.asyncIterator]() as AsyncIterator<string, undefined>;
  let unread = '';

  const ask = async (command: string, answer: string, fields: PmiFields = {}): Promise<Map<string, string>> => {
    socket.write(writePmiLine(command, fields));
    let line;
    while (!(line = readPmiLine(unread))) {
      const chunk = await chunks.next().catch((error: unknown) => {
        signal.throwIfAborted();
        throw hungUp(command, messageOf(error));
      });
      if (chunk.done) throw hungUp(command, 'the launcher hung up');
      unread += chunk.value;
    }
    unread = line.rest;
    const { fields: reply } = line;
    if (reply.get('cmd') !== answer) throw pmiError(`"${command}" was answered with "${reply.get('cmd') ?? ''}"`);
    if ((reply.get('rc') ?? '0') !== '0')
      throw pmiError(`"${command}" failed: ${reply.get('msg') ?? 'no reason given'}`);
    return reply;
  };

  try {
    await ask('init', 'response_to_init', { pmi_version: 1, pmi_subversion: 1 });
    await ask('get_maxes', 'maxes');
    const kvsname = (await ask('get_my_kvsname', 'my_kvsname')).get('kvsname') ?? '';
    if (value !== undefined) await ask('put', 'put_result', { kvsname, key: KEY, value });
    await ask('barrier_in', 'barrier_out');
    const shared = (await ask('get', 'get_result', { kvsname, key: KEY })).get('value') ?? '';
    await ask('finalize', 'finalize_ack');
    return shared;
  } finally {
    socket.destroy();
  }
}

let isSpent = false;

function openSocket(fd: number, signal: AbortSignal): Socket {
  if (isSpent) throw pmiError('an earlier joinGroup in this process has used it up');
  try {
    if (!fstatSync(fd).isSocket()) throw new Error('it is not a socket');
    const socket = new Socket({ fd, readable: true, writable: true, signal }).setEncoding('latin1');
    isSpent = true;
    return socket.on('error', () => undefined);
  } catch (cause) {
    const advice = 'A process that a rank started has its variables, but not its socket';
    throw new ShardwireError('ERR_INVALID_ARGUMENT', `Cannot use PMI_FD ${fd}: ${messageOf(cause)}. ${advice}.`, {
      cause,
    });
  }
}

function hungUp(command: string, why: string): ShardwireError {
  return new ShardwireError('ERR_UNREACHABLE', `The launcher's PMI did not answer "${command}": ${why}.`);
}
