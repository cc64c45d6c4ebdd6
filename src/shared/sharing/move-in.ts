import type { StreamChannel } from '../channel/channel.js';
import type { ChannelHandover, StreamHandover } from '../channel/handover.js';
import type { ChannelStream } from '../channel/stream.js';
import { CloseMode } from '../native/mailroom.js';
import { Ending, endingOf, inboundEndingOf, KeyClass, keyOf } from './mail.js';
import { NO_STREAM } from './post.js';
import { closeOutbound, type SharedChannel } from './shared-channel.js';
import { Witness } from './shared-state.js';

/**
 * Moves the engine thread's streams from its own channel into the mailroom, in one go and without running user code.
 * Returns what the hub goes on with, or undefined if nothing more can arrive or be sent: the channel then ends by itself.
 *
 * `quiesce` stops the link from delivering to this thread, and delivers what was under way.
 */
export function moveIn(direct: StreamChannel, shared: SharedChannel, quiesce: () => void): ChannelHandover | undefined {
  const { acceptQueue } = direct.streams;
  const { handler } = acceptQueue;
  acceptQueue.handler = undefined;
  const known = direct.streams.all().filter((stream) => !acceptQueue.waiting.has(stream));
  const fronts = known.map((stream) => stream.detachFront());
  quiesce();
  direct.acceptEarlyClose();

  const streams = [...new Set([...known, ...acceptQueue.waiting, ...direct.streams.all()])];
  const partials = streams.map((stream) => moveInbound(stream, shared, direct));
  if (direct.failure) shared.state.recordOutcome(Witness.Engine, direct.failure);
  let handover: ChannelHandover | undefined;
  if (direct.isEnding) {
    closeOutbound(shared.room, direct.failure ? Ending.ConnectionFailed : Ending.ClosedByPeer);
    for (const { id } of acceptQueue.waiting) shared.announce(id);
    acceptQueue.waiting.clear();
  } else {
    const { post } = shared;
    const moved = streams.map((stream, index) => ({ ...moveOutbound(stream, shared), partial: partials[index] }));
    const live = moved.filter(({ id }) => direct.streams.find(id));
    handover = direct.handOver(live, post, () => post.flush(NO_STREAM, undefined));
  }

  for (const front of fronts) shared.adopt(front);
  if (handler) shared.onStream(handler);
  shared.state.becomeReady(direct.streams.nextOwnId, direct.streams.ownOpenCount);
  return handover;
}

function moveInbound(stream: ChannelStream, { room }: SharedChannel, direct: StreamChannel): StreamHandover['partial'] {
  const { receiver } = stream;
  const key = keyOf(stream.id, KeyClass.Inbound);
  const partial = receiver.handOver((message) => room.append(key, message, true));
  const { outcome } = receiver;
  if (outcome && !(outcome.cause && outcome.cause === direct.failure)) {
    room.close(key, inboundEndingOf(stream, outcome.cause), CloseMode.Keep);
  }
  return partial;
}

function moveOutbound(stream: ChannelStream, { room, post }: SharedChannel): Omit<StreamHandover, 'partial'> {
  const { id, sender } = stream;
  const key = keyOf(id, KeyClass.Outbound);
  const senderHandover = sender.handOver(
    (records) => room.append(key, records, false),
    () => post.flush(id, undefined),
  );
  if (sender.failure) room.close(key, endingOf(sender.failure, stream), CloseMode.Drop);
  else if (sender.ending) room.close(key, Ending.Ended, CloseMode.Keep);
  return { ...stream.describe(), sender: senderHandover };
}
