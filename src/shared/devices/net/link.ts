import type { Socket } from 'node:net';
import { outsideCallersContext } from '../../base/async-context.js';
import { asShardwireError, type ShardwireError } from '../../base/errors.js';
import { setImmediate } from '../../base/timers.js';
import { LinkFailure } from '../../link/link.js';
import { type Claim, type Commit, NO_LISTENER, type Transport } from '../../link/transport.js';
import type { Block } from '../../memory/block.js';
import { Layout } from '../../memory/layout.js';
import { HEADER_BYTES, Kind, kindOf, subjectOf, writeHeader } from '../../wire/fragment.js';
import {
  MAX_OPERATIONS,
  Operation,
  readRequest,
  REPLY_BYTES,
  REQUEST_BYTES,
  Status,
  writeReply,
} from '../../wire/one-sided.js';
import type { LinkSecrets } from '../device.js';
import { StreamCiphers } from '../encryption/stream-ciphers.js';
import { HEARTBEAT_ASKS } from '../sockets/protocol.js';
import { readSocket } from './read-socket.js';
import { NetReader } from './reader.js';
import { deliverLater, mayDeliver } from './turns.js';
import { NetWriter } from './writer.js';

/** What a net link needs of the set that it is in. */
export interface NetLinkOwner {
  onHeard(): void;
  explain(failure: LinkFailure): ShardwireError;
  onDropped(): void;
}

/** A tcp link on node:net, which the engine thread's event loop drives. */
export class NetLink implements Transport {
  listener = NO_LISTENER;
  readonly peerMemory = undefined;
  readonly maxOvertaking = 0;
  readonly retransmits = 0;
  readonly metrics = undefined;
  /** Fragments wait for the application's turn, so the peer's silence cannot be judged. */
  isBehind = false;
  private readonly socket: Socket;
  private readonly reader: NetReader;
  private readonly writer: NetWriter;
  private readonly closed: Promise<void>;
  private isDropped = false;
  private isLost = false;
  private hasHungUp = false;
  private isFinishing = false;
  private isTurnEnding = false;
  private wantsTurnEnd = false;
  private owesHeartbeat = false;
  private flushSeen = 0;
  private flushAcknowledged = 0;
  /** The numbers of the peer's lookups of regions, of which this side has none. */
  private readonly owedDenials = new Set<number>();

  constructor(
    given: Socket,
    secrets: LinkSecrets | undefined,
    private readonly owner: NetLinkOwner,
  ) {
    const socket = (this.socket = readSocket(given, (chunk) => this.run(() => this.onData(chunk))));
    const ciphers = secrets && ciphersFor(secrets);
    this.reader = new NetReader(ciphers);
    this.writer = new NetWriter(socket, ciphers, (hasMadeRoom) => this.run(() => this.onWritten(hasMadeRoom)));
    const onHangUp = (): void => {
      this.hasHungUp = true;
      if (!this.isBehind) this.run(this.deliver);
    };
    this.closed = new Promise((resolve) => (socket.destroyed ? setImmediate(resolve) : socket.once('close', resolve)));
    void this.closed.then(onHangUp);
    socket.on('error', () => undefined).on('end', onHangUp);
  }

  get isUp(): boolean {
    return !this.isDropped;
  }

  get bytesSent(): number {
    return this.writer.bytesSent;
  }

  claim(payloadBytes: number, wishBytes: number): Claim | undefined {
    return this.writer.claim(payloadBytes, wishBytes);
  }

  hasRoom(payloadBytes: number): boolean {
    return this.writer.hasRoom(payloadBytes);
  }

  commit(payloadBytes: number, how: Commit): void {
    this.writer.commit(payloadBytes, how);
    this.endTurnSoon();
  }

  sealed(payloadBytes: number): void {
    this.writer.sealed(payloadBytes);
    this.endTurnSoon();
  }

  requestTurnEnd(): void {
    this.wantsTurnEnd = true;
    this.endTurnSoon();
  }

  sendHeartbeat(): void {
    this.owesHeartbeat = true;
    this.endTurnSoon();
  }

  finish(): void {
    this.isFinishing = true;
    this.endTurnSoon();
  }

  drop(): Promise<void> {
    if (this.isDropped) return this.closed;
    this.isDropped = this.isLost = true;
    this.listener = NO_LISTENER;
    this.writer.write();
    this.socket.destroy();
    this.owner.onDropped();
    return this.closed;
  }

  lose(failure: LinkFailure): void {
    if (!this.isLost) this.fail(this.owner.explain(failure));
  }

  private fail(error: unknown): void {
    this.isLost = true;
    this.socket.destroy();
    this.listener.onLost(asShardwireError(error));
  }

  /** A socket's events come in the async context of whoever connected or last wrote. */
  private run(step: () => void): void {
    try {
      if (!this.isLost) outsideCallersContext(step);
    } catch (error) {
      this.fail(error);
    }
  }

  private onData(chunk: Uint8Array): void {
    if (this.reader.push(chunk)) this.owner.onHeard();
    if (!this.isBehind) this.deliver();
  }

  private readonly deliver = (): void => {
    const { reader, socket } = this;
    const wasBehind = this.isBehind;
    let mayHaveMore = true;
    while (mayHaveMore && mayDeliver() && !this.isLost) mayHaveMore = reader.next(this.onFragment);
    this.isBehind = mayHaveMore;
    if (mayHaveMore) {
      socket.pause();
      deliverLater(() => this.run(this.deliver));
    } else if (reader.failure || this.hasHungUp) {
      this.lose(reader.failure || LinkFailure.HungUp);
    } else if (wasBehind) {
      socket.resume();
    }
  };

  private readonly onFragment = (block: Block, at: number, length: number): void => {
    const [kind, subject] = [kindOf(block.words, at), subjectOf(block.words, at)];
    if (kind === Kind.Heartbeat) return this.onHeartbeat(subject);
    if (kind === Kind.Request || kind === Kind.PutData) {
      const isRequest = kind === Kind.Request && length === REQUEST_BYTES && subject < MAX_OPERATIONS;
      if (!isRequest || readRequest(block, at + HEADER_BYTES).operation !== Operation.Lookup)
        return this.lose(LinkFailure.Malformed);
      this.owedDenials.add(subject);
      return this.endTurnSoon();
    }
    if (kind === Kind.FlushRequest) {
      this.flushSeen = subject | 0;
      this.sendHeartbeat();
    }
    this.listener.onFragment(kind, subject, block, at + HEADER_BYTES, length);
  };

  private onHeartbeat(subject: number): void {
    if (subject >= HEARTBEAT_ASKS) this.sendHeartbeat();
    if ((subject | 0) !== this.flushAcknowledged) this.listener.onAcknowledged((this.flushAcknowledged = subject | 0));
  }

  private onWritten(hasMadeRoom: boolean): void {
    if (hasMadeRoom) this.listener.onRoom();
    this.endTurnSoon();
  }

  private endTurnSoon(): void {
    if (this.isTurnEnding) return;
    this.isTurnEnding = true;
    setImmediate(() => this.run(this.endTurn));
  }

  private readonly endTurn = (): void => {
    const { writer, socket } = this;
    this.isTurnEnding = false;
    if (this.wantsTurnEnd) {
      this.wantsTurnEnd = false;
      this.listener.onTurnEnd();
    }
    if (writer.isOpen) return;
    if (writer.hasRoom(0)) this.writeOwed();
    if (!this.isFinishing) return writer.flush();
    writer.write();
    socket.end();
  };

  private writeOwed(): void {
    const { writer } = this;
    if (this.owesHeartbeat) {
      const { block, offset } = writer.reserve(0);
      writeHeader(block.words, offset, Kind.Heartbeat, this.flushSeen >>> 0, 0);
      writer.sealed(0);
    }
    for (const id of this.owedDenials) {
      const { block, offset } = writer.reserve(REPLY_BYTES);
      writeHeader(block.words, offset, Kind.Reply, id, REPLY_BYTES);
      writeReply(block.words, offset + HEADER_BYTES, Status.Denied, false, 0, 0);
      writer.sealed(REPLY_BYTES);
    }
    this.owesHeartbeat = false;
    this.owedDenials.clear();
  }
}

/** For one link, whose id there is 0. */
function ciphersFor(secrets: LinkSecrets): StreamCiphers {
  const create = (layout: Layout): StreamCiphers => new StreamCiphers(layout, 1, 1);
  const ciphers = create(new Layout(Layout.allocate(create)));
  ciphers.attach(0, secrets);
  return ciphers;
}
