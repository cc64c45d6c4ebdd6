import { randomBytes } from 'node:crypto';
import { type Deadline, unlessAborted } from '../../../shared/base/deadline.js';
import { invalidArgument, protocolError, ShardwireError } from '../../../shared/base/errors.js';
import { MAX_RANKS } from '../../../shared/wire/group.js';
import { encodeFrame, type FieldValues, type Frame } from '../../../shared/wire/handshake.js';
import { PORT_TOKEN_BYTES, type PortName, readPortName } from '../../../shared/wire/port-name.js';
import type { ControlChannel } from '../../cm/control-channel.js';
import { allGather, broadcast } from '../collectives/data-movement.js';
import type { Exchange } from '../collectives/exchange.js';
import type { CollectiveQueue } from '../collectives/queue.js';
import { connectToControlServer, closeGracefully } from './control-server.js';
import type { Mesh } from '../mesh.js';
import { deriveSecret, type GroupContext } from '../context.js';
import { RankMap } from '../rank-map.js';
import { readWhole, unlessFailure, writeFailure } from './failure.js';
import { form, type Formed } from './form.js';
import { firstRemote, hostOfPeer, listenHostFor, LOOPBACK, targetOf, readHost, withOwnZones } from './hosts.js';
import { JobListener } from './job-listener.js';

const MAX_OPEN_PORTS = 64;
const DERIVED_TOKEN_BYTES = 32;

/**
 * Connects a group to another job, as MPI_Comm_accept and MPI_Comm_connect do. The two ranks 0 exchange frames, and
 * each broadcasts what it receives, failures included, to its own group.
 */
export class JobConnector {
  /** At rank 0, by token in hex. They stay open as long as the group does. */
  private readonly listeners = new Map<string, JobListener>();
  private readonly secret: Buffer | undefined;

  constructor(
    private readonly groupContext: GroupContext,
    private readonly home: Formed,
    private readonly collectives: CollectiveQueue,
    private readonly facesNetwork: boolean,
  ) {
    this.secret = groupContext.handshakeContext.settings.secret;
    home.mesh.signal.addEventListener('abort', () => this.closeAll());
  }

  open(deadline: Deadline | undefined): Promise<string> {
    return this.collectives.run({ kind: 'openPort' }, deadline, async (exchange) => {
      return (await this.fromRoot(exchange, async () => ({ name: await this.openAtRoot() }))).text('name');
    });
  }

  async connectJobs(role: 'accept' | 'connect', portName: unknown, deadline: Deadline | undefined): Promise<Mesh> {
    const connecting = new AbortController();
    const { signal } = this.home.mesh;
    const giveUp = (): void => connecting.abort(signal.reason);
    signal.addEventListener('abort', giveUp);
    try {
      return await this.collectives.run({ kind: role }, deadline, async (exchange) => {
        const mesh = await this.formWithOther(exchange, role === 'accept', portName, connecting.signal);
        // Its caller has stopped waiting.
        if (connecting.signal.aborted) mesh.onLost(mesh.rankMap.own, 'it gave up connecting to the other job.');
        return mesh;
      });
    } catch (error) {
      connecting.abort(error);
      throw error;
    } finally {
      signal.removeEventListener('abort', giveUp);
    }
  }

  private async formWithOther(
    exchange: Exchange,
    isAccepting: boolean,
    portName: unknown,
    signal: AbortSignal,
  ): Promise<Mesh> {
    const { mesh, ownHost, rootHost } = this.home;
    let otherRoot: ControlChannel | undefined;
    try {
      const parameters = await this.fromRoot(exchange, () => {
        const name = checkPortName(portName);
        const keep = (control: ControlChannel): ControlChannel => (otherRoot = control);
        return isAccepting ? this.acceptAtRoot(name, keep, signal) : this.connectAtRoot(name, keep, signal);
      });
      const otherSize = parameters.integer('size', 1, MAX_RANKS);
      const otherHost = readHost(parameters, 'host');
      const rankMap = RankMap.ofTwoJobs(mesh.rankMap.own, mesh.rankMap.size, otherSize, isAccepting);
      return await form(this.groupContext, {
        rankMap,
        secret: deriveSecret(this.secret, parameters.bytes('token', DERIVED_TOKEN_BYTES)),
        listenHost: readHost(parameters, 'listenHost'),
        ownHost,
        signal,
        locate: (member, host) =>
          withOwnZones(
            firstRemote(host, rankMap.isAddressable(member) ? otherHost : LOOPBACK, rootHost),
            firstRemote(rootHost, otherHost),
          ),
        exchange: async (entry) => {
          const own = (await allGather(exchange, encodeFrame('card', entry))).map(readWhole);
          const received = await this.fromRoot(exchange, async () => {
            void otherRoot?.send('cards', { cards: own });
            return { cards: (await receiveEntries(otherRoot as ControlChannel, signal)).frames('cards', otherSize) };
          });
          const others = received.frames('cards', otherSize);
          if (others.length < otherSize) throw protocolError('it left out some ranks');
          return isAccepting ? own.concat(others) : others.concat(own);
        },
      });
    } finally {
      if (otherRoot) void closeGracefully(otherRoot);
    }
  }

  private async acceptAtRoot(name: PortName, keep: Keep, signal: AbortSignal): Promise<FieldValues> {
    const listener = this.listeners.get(name.token.toString('hex'));
    if (!listener) throw new ShardwireError('ERR_INVALID_ARGUMENT', '"portName" is not a port that this group opened.');
    const [control, arriveFrame] = await listener.nextClient(signal);
    const nonce = randomBytes(PORT_TOKEN_BYTES);
    void keep(control).send('welcome', { ...this.ownParameters, nonce });
    return this.parametersWith(control, arriveFrame, deriveSecret(name.token, nonce));
  }

  private async connectAtRoot(name: PortName, keep: Keep, signal: AbortSignal): Promise<FieldValues> {
    const secret = deriveSecret(this.secret, name.token);
    const control = keep(await connectToControlServer(targetOf(name), { secret }, signal));
    void control.send('arrive', this.ownParameters);
    const welcome = await unlessAborted(signal, control.receive('welcome'));
    return this.parametersWith(control, welcome, deriveSecret(name.token, welcome.bytes('nonce', PORT_TOKEN_BYTES)));
  }

  private get ownParameters(): FieldValues {
    return { size: this.home.mesh.rankMap.size, listenHost: this.home.listenHost };
  }

  private parametersWith({ tcp }: ControlChannel, other: Frame, token: Buffer): FieldValues {
    const host = hostOfPeer(tcp);
    const listenHost = listenHostFor([host, this.home.listenHost, readHost(other, 'listenHost')]);
    return { size: other.integer('size', 1, MAX_RANKS), host, listenHost, token };
  }

  private async openAtRoot(): Promise<string> {
    if (this.listeners.size >= MAX_OPEN_PORTS)
      throw new ShardwireError(
        'ERR_NO_RESOURCES',
        `A group opens at most ${MAX_OPEN_PORTS} ports. One can accept many jobs.`,
      );
    const listener = new JobListener(this.secret);
    const name = await listener.open(this.facesNetwork);
    this.listeners.set(listener.token.toString('hex'), listener);
    if (this.home.mesh.signal.aborted) this.closeAll();
    return name;
  }

  private closeAll(): void {
    for (const listener of this.listeners.values()) listener.close();
    this.listeners.clear();
  }

  /** Rank 0 runs `step`, and every rank gets its result or its error. */
  private async fromRoot(exchange: Exchange, step: () => Promise<FieldValues>): Promise<Frame> {
    const isRoot = this.home.mesh.rankMap.own === 0;
    const result = isRoot ? await Promise.resolve().then(step).catch(writeFailure) : {};
    return unlessFailure(readWhole(await broadcast(exchange, 0, encodeFrame('card', result))));
  }
}

/** Takes ownership of the socket to the other job's rank 0. */
type Keep = (control: ControlChannel) => ControlChannel;

function checkPortName(portName: unknown): PortName {
  const name = typeof portName === 'string' ? readPortName(portName) : undefined;
  // Shows only its type: a port name that is nearly right holds a secret.
  if (!name)
    throw invalidArgument('portName', 'the whole result of openPort()', portName === '' ? '' : typeof portName);
  return name;
}

function receiveEntries(control: ControlChannel, signal: AbortSignal): Promise<Frame> {
  const received = control.receive('cards').catch((cause: unknown) => {
    throw new ShardwireError('ERR_PEER_LOST', 'The other job gave up, or was lost, while the two connected.', {
      cause,
    });
  });
  return unlessAborted(signal, received);
}
