// A NAT on loopback for one connection, which can drop, repeat and forge its datagrams.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { onTestFinished } from 'vitest';

const HOST = '127.0.0.1';

/** For one test. Resolves with undefined if the port is taken. */
export async function bindUdp(port = 0) {
  const socket = createSocket({ type: 'udp4', recvBufferSize: 2 ** 22 });
  onTestFinished(() => void socket.close());
  return once(socket.bind(port, HOST), 'listening').then(
    () => socket,
    () => undefined,
  );
}

/** One direction. */
class Way {
  seen = [];
  /** Returns the datagrams to pass on in this one's place. */
  edit = (datagram) => [datagram];

  constructor(socket, port) {
    Object.assign(this, { socket, port });
  }

  inject(datagram) {
    return new Promise((resolve) => this.socket.send(datagram, this.port, HOST, resolve));
  }

  relay(datagram) {
    this.seen.push(datagram);
    for (const edited of this.edit(datagram)) this.inject(edited);
  }
}

/** `beforeAnswer` may hold back the listener's answer to an offer. */
export async function startMiddlebox(target, beforeAnswer = () => {}) {
  const targetPort = Number(target.split(':')[1]);
  const server = createServer((client) => {
    const upstream = connect(targetPort, HOST).setNoDelay(true);
    for (const socket of [client.setNoDelay(true), upstream]) {
      socket.on('error', () => {});
      onTestFinished(() => void socket.destroy());
    }
    client.pipe(upstream).on('end', () => client.end());
    upstream.on('data', async (bytes) => {
      if (bytes.includes('"answer"')) await beforeAnswer();
      client.write(bytes);
    });
  });
  onTestFinished(() => void server.close());
  let front;
  while (!front) {
    if (server.listening) server.close();
    await once(server.listen(0, HOST), 'listening');
    front = await bindUdp(server.address().port);
  }
  const back = await bindUdp();
  const toListener = new Way(back, targetPort);
  const toConnector = new Way(front, undefined);
  front.on('message', (datagram, { port }) => {
    toConnector.port = port;
    toListener.relay(datagram);
  });
  back.on('message', (datagram) => toConnector.relay(datagram));
  return { address: `${HOST}:${server.address().port}`, toListener, toConnector };
}
