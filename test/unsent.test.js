import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { startEngine } from './support/peer.js';
import { RawSocket } from './support/raw-peer.js';
import { MiB, pattern, until } from './support/tools.js';

/** What the kernel holds for sending at the other end of a loopback socket. */
function bytesQueuedFor({ localPort, remotePort }) {
  const hex = (port) => port.toString(16).toUpperCase().padStart(4, '0');
  const row = new RegExp(`:${hex(remotePort)} \\w+:${hex(localPort)} 01 (\\w+):`);
  return parseInt(row.exec(readFileSync('/proc/net/tcp', 'utf8'))[1], 16);
}

test('little waits in the socket of a tcp link whose peer does not read', async () => {
  const engine = await startEngine();
  let connection;
  const { address } = await engine.listen({ host: '127.0.0.1' }, (accepted) => (connection = accepted));
  const { socket } = await (await RawSocket.connect(address)).handshake();
  socket.pause();
  await until(() => connection);
  for (let count = 0; count < 7; count++) connection.stream().send(pattern(MiB));
  await until(() => bytesQueuedFor(socket) > 0);
  await sleep(100);
  expect(bytesQueuedFor(socket)).toBeLessThan(MiB / 2);
  connection.destroy();
});
