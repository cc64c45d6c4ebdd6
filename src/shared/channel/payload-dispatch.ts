// Checks the peer's fragments that have a payload, other than Data, and passes each to the part of the channel that it is for.
import { protocolError } from '../base/errors.js';
import type { PeerMemory } from '../link/peer-memory.js';
import type { Block } from '../memory/block.js';
import { readAbort } from '../wire/abort.js';
import { ENDED_STREAMS, GRANT_BYTES, GRANT_STEP_BYTES, grantedBytes, grantedStream } from '../wire/credit.js';
import { Kind, readU53 } from '../wire/fragment.js';
import { PAIR_BYTES, readPair } from '../wire/pull.js';
import type { InboundCredit } from './inbound-credit.js';
import type { Outbound } from './outbound.js';
import type { RingTable } from './publishing/ring-table.js';
import { Pull, type Pulls } from './pull.js';
import type { RegionClient } from './regions/region-client.js';
import type { StreamTable } from './stream-table.js';

interface PayloadTarget {
  readonly streams: StreamTable;
  readonly outbound: Outbound;
  readonly credit: InboundCredit;
  readonly pulls: Pulls;
  readonly operations: RegionClient;
  readonly peerMemory: PeerMemory | undefined;
  readonly rings: RingTable | undefined;
  onRoom(): void;
}

export function dispatchPayload(
  channel: PayloadTarget,
  kind: Kind,
  subject: number,
  block: Block,
  offset: number,
  length: number,
): void {
  switch (kind) {
    case Kind.Credit:
      return onGrants(channel, block, offset, length);
    case Kind.Abort:
      return channel.streams.find(subject)?.onPeerAbort(readAbort(block.words, offset, length));
    case Kind.Pull:
      if (!channel.peerMemory) throw protocolError('it offered its memory on a device that cannot read it');
      return channel.streams.receiving(subject).receiver.onPull(new Pull(block, offset, length));
    case Kind.Pulled:
      return onPulled(channel, subject, block, offset, length);
    case Kind.GrantStep:
      return onGrantStep(channel, subject, block, offset, length);
    case Kind.Ring:
      return requireRings(channel).onStep(subject, block, offset, length);
    case Kind.SharedData:
      return requireRings(channel).onReference(block, offset, length, (copy, byteCount) =>
        channel.streams.receiving(subject).receiver.onData(copy, 0, byteCount),
      );
    case Kind.GetData:
      return channel.operations.onGetData(subject, block, offset, length);
    case Kind.Reply:
      return channel.operations.onReply(subject, block, offset, length);
    case Kind.Request:
      // The shard has answered it.
      return;
    default:
      throw protocolError(`a fragment of kind ${kind} has a payload`);
  }
}

function requireRings(channel: PayloadTarget): RingTable {
  if (!channel.rings) throw protocolError("it named a publisher's ring on a device that cannot map it");
  return channel.rings;
}

function onGrantStep(channel: PayloadTarget, id: number, { words }: Block, offset: number, length: number): void {
  if (length !== GRANT_STEP_BYTES) throw protocolError('a step for grants is malformed');
  const stream = channel.streams.find(id);
  if (stream) channel.credit.setStep(stream.receiver.account, readU53(words, offset >> 2));
}

function onPulled(channel: PayloadTarget, id: number, { words }: Block, offset: number, length: number): void {
  if (length !== PAIR_BYTES) throw protocolError('its answer to an offer is malformed');
  const [pulledBytes, refused] = readPair(words, offset);
  channel.pulls.refused ||= refused !== 0;
  channel.streams.findUsed(id)?.sender.onPulled(pulledBytes);
}

function onGrants(channel: PayloadTarget, { words }: Block, offset: number, length: number): void {
  if (length % GRANT_BYTES !== 0) throw protocolError('a list of grants is cut short');
  for (let at = offset; at < offset + length; at += GRANT_BYTES) {
    const id = grantedStream(words, at);
    channel.outbound.grant(
      id === ENDED_STREAMS ? undefined : channel.streams.findUsed(id)?.sender,
      grantedBytes(words, at),
    );
  }
  channel.onRoom();
}
