import { type Deadline, watchDeadline } from '../base/deadline.js';
import type { ShardwireError } from '../base/errors.js';
import { DeferredDeliveries } from '../base/time-slice.js';
import type { Limits } from '../channel/context.js';
import { bufferChanged } from '../channel/payload.js';
import { MessageMemory } from '../channel/message-memory.js';
import type { OperationSpec, RegionRequester } from '../channel/regions/region-client.js';
import { copyBytes } from '../memory/block.js';
import { Change, type Mailroom } from '../native/mailroom.js';
import { Operation, type Reply } from '../wire/one-sided.js';
import {
  COMMANDS_KEY,
  describeRoom,
  Ending,
  ENDINGS_KEY,
  errorOf,
  KeyClass,
  keyOf,
  look,
  takeEntries,
} from './mail.js';
import { decodeError, decodeNote, decodeReply, encodeCall, encodeNote, type Note, Say } from './notes.js';
import type { SharedState } from './shared-state.js';

/** For a flush that is about no stream in particular. */
export const NO_STREAM = -1;

/** What the hub said, or that it never will: with a cause if the connection failed. */
type Answer = Note | { readonly say: undefined; readonly cause: ShardwireError | undefined };

/** One thread's commands to the hub, and its answers. */
export class Post implements RegionRequester {
  readonly answersKey: number;
  readonly memory = new MessageMemory();
  readonly deferred = new DeferredDeliveries();
  private readonly member: number;
  private readonly waiting = new Map<number, (answer: Answer) => void>();
  private lastTicket = 0;
  private silence: Answer | undefined = undefined;

  constructor(
    readonly room: Mailroom,
    readonly state: SharedState,
    readonly limits: Limits,
    readonly isConnectingSide: boolean,
    private readonly onAnnounce: (id: number) => void,
  ) {
    this.member = describeRoom(room).member;
    this.answersKey = keyOf(this.member, KeyClass.Answers);
  }

  errorOf(ending: Ending, id: number): ShardwireError {
    const cause = ending === Ending.ConnectionFailed ? this.state.outcome : undefined;
    return cause ?? errorOf(ending, id);
  }

  /** Returns why the hub takes no more commands, if it does not. */
  tell(say: Say, number: number, ticket = 0, body?: Uint8Array[]): Ending {
    const result = this.room.append(COMMANDS_KEY, encodeNote(say, this.member, ticket, number, body), true);
    return result < 0 ? -result : Ending.None;
  }

  tellEnding(say: Say, id: number): void {
    if (!this.silence) this.room.append(ENDINGS_KEY, encodeNote(say, this.member, 0, id), true);
  }

  /** A closing hub takes no command, but the close itself then tells whether the peer has everything: false. */
  async flush(id: number, deadline: Deadline | undefined): Promise<boolean> {
    const ticket = this.newTicket();
    if (!this.silence) this.tell(Say.Flush, id, ticket);
    const answer = await this.expect(ticket, deadline, () => `the peer to take all of stream ${id}`);
    if (answer.say === undefined && answer.cause) throw answer.cause;
    return answer.say !== undefined;
  }

  perform(spec: OperationSpec, deadline: Deadline | undefined): Promise<Reply> {
    const ticket = this.newTicket();
    const bytes = spec.operation === Operation.Put ? spec.bytes : undefined;
    const ending = this.tell(Say.Call, Number(deadline !== undefined), ticket, encodeCall(spec, bytes));
    return ending ? Promise.reject(this.errorOf(ending, NO_STREAM)) : this.replyTo(ticket, spec, deadline);
  }

  async requestMap(spec: OperationSpec, deadline: Deadline | undefined): Promise<void> {
    await this.perform(spec, deadline);
  }

  newTicket(): number {
    return ++this.lastTicket;
  }

  /** For a call that the hub has under this ticket. */
  async replyTo(ticket: number, { bytes, length }: OperationSpec, deadline: Deadline | undefined): Promise<Reply> {
    const onPiece = ({ number, body }: Note): void => {
      if (bytes?.length === length) copyBytes(bytes, number, body, 0, body.length);
    };
    const answer = await this.expect(ticket, deadline, () => "the peer's answer to a one-sided operation", onPiece);
    if (answer.say === undefined) throw answer.cause ?? errorOf(Ending.ClosedHere, NO_STREAM);
    if (bytes && bytes.length !== length) throw bufferChanged();
    return decodeReply(answer);
  }

  readAnswers(): void {
    look(this.room, this.answersKey, Change.Filled);
    for (const entry of takeEntries(this.room, this.answersKey)) {
      const note = decodeNote(entry);
      if (note.say === Say.Announce && note.ticket === 1) this.tell(Say.Accept, 0);
      if (note.say === Say.Announce) this.onAnnounce(note.number);
      else this.waiting.get(note.ticket)?.(note);
    }
  }

  /** No more answers will be read. */
  finish(cause: ShardwireError | undefined): void {
    this.silence ??= { say: undefined, cause };
    for (const settle of this.waiting.values()) settle(this.silence);
  }

  private expect(
    ticket: number,
    deadline: Deadline | undefined,
    waitingFor: () => string,
    onPiece?: (note: Note) => void,
  ): Promise<Answer> {
    if (this.silence) return Promise.resolve(this.silence);
    return new Promise((resolve, reject) => {
      const stopWatching = watchDeadline(deadline, waitingFor, (error) => {
        this.waiting.delete(ticket);
        this.tell(Say.Cancel, 0, ticket);
        reject(error);
      });
      this.waiting.set(ticket, (answer) => {
        if (answer.say === Say.Piece) return onPiece?.(answer);
        this.waiting.delete(ticket);
        stopWatching();
        if (answer.say === Say.Failed) reject(decodeError(answer.body));
        else resolve(answer);
      });
    });
  }
}
