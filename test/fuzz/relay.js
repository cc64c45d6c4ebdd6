import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';

const HOST = '127.0.0.1';

/** Stands before a port, for TCP and UDP. `edit` is given each chunk or datagram, either way, and returns what goes on. */
export async function startRelay(port, edit) {
  const sockets = [];
  const server = createServer({ allowHalfOpen: true }, (near) => {
    const far = connect({ port, host: HOST, allowHalfOpen: true });
    for (const [from, to] of [
      [near, far],
      [far, near],
    ]) {
      sockets.push(from.setNoDelay(true));
      from.on('data', (chunk) => to.write(edit(chunk, 'tcp')));
      from.on('end', () => to.end()).on('error', () => to.destroy());
    }
  });
  await once(server.listen(0, HOST), 'listening');
  const [front, back] = [0, 1].map(() => createSocket({ type: 'udp4', recvBufferSize: 2 ** 20 }));
  const close = () => {
    for (const each of [server, front, back]) each.close();
    for (const socket of sockets) socket.destroy();
  };
  try {
    await once(front.bind(server.address().port, HOST), 'listening');
  } catch {
    close();
    return startRelay(port, edit);
  }
  let clientPort;
  front.on('message', (datagram, from) => {
    clientPort = from.port;
    back.send(edit(datagram, 'udp'), port, HOST);
  });
  back.on('message', (datagram) => front.send(edit(datagram, 'udp'), clientPort, HOST));
  return { address: `${HOST}:${server.address().port}`, close };
}
