// A NAT on loopback for one connection, which can drop, repeat and forge its datagrams.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { onTestFinished } from 'vitest';

const HOST = '127.0.0.1';

/** For one test. Resolves with undefined if the port is taken. */
export async function bindUdp(port = 0, host = HOST) {
  const socket = createSocket({ type: 'udp4', recvBufferSize: 2 ** 22 });
  onTestFinished(() => void socket.close());
  return once(socket.bind(port, host), 'listening').then(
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

/** Relays TCP, and binds a UDP socket to the same port number. */
async function startFront(targetPort, beforeAnswer = () => {}) {
  const controlSockets = [];
  const server = createServer((client) => {
    const upstream = connect(targetPort, HOST).setNoDelay(true);
    controlSockets.push({ client, upstream });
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
  return { address: `${HOST}:${server.address().port}`, front, controlSockets };
}

/** A NAT for any number of links. After `forget` each gets a new port, and the old ones lead nowhere. */
export async function startNat(target) {
  const targetPort = Number(target.split(':')[1]);
  const { address, front } = await startFront(targetPort);
  const mappings = new Map();
  const spare = await Promise.all(Array.from({ length: 16 }, () => bindUdp()));
  front.on('message', (datagram, { port }) => {
    if (!mappings.has(port)) {
      const back = spare.pop().on('message', (reply) => mappings.get(port) === back && front.send(reply, port, HOST));
      mappings.set(port, back);
    }
    mappings.get(port).send(datagram, targetPort, HOST);
  });
  return { address, forget: () => mappings.clear() };
}

/** `beforeAnswer` may hold back the listener's answer to an offer. */
export async function startMiddlebox(target, beforeAnswer) {
  const targetPort = Number(target.split(':')[1]);
  const { address, front, controlSockets } = await startFront(targetPort, beforeAnswer);
  const back = await bindUdp();
  const toListener = new Way(back, targetPort);
  const toConnector = new Way(front, undefined);
  front.on('message', (datagram, { port }) => {
    toConnector.port = port;
    toListener.relay(datagram);
  });
  const relayBack = (socket) =>
    socket.on('message', (datagram) => socket === toListener.socket && toConnector.relay(datagram));
  relayBack(back);
  return {
    address,
    toListener,
    toConnector,
    /** Gives the connector's datagrams another source, and drops what comes for the old one. */
    rebind: async (host) => void (toListener.socket = relayBack(await bindUdp(0, host))),
    resetControlSockets() {
      for (const { client, upstream } of controlSockets)
        for (const socket of [client, upstream]) socket.resetAndDestroy();
    },
  };
}
