/** What a watch waits for. Closed is also told when the last batch leaves a closed queue. */
export const enum Change {
  None = 0,
  Filled = 1,
  Popped = 2,
  Closed = 4,
}

export const enum CloseMode {
  /** Does nothing to a queue that is closed already. */
  Keep,
  /** As Keep, but a queue that it closes is emptied. */
  DropIfFirst,
  /** Empties the queue, and replaces any earlier code. */
  Drop,
}

/** A key's two low bits are its class. */
export const KEY_CLASSES = 4;
/** A batch starts with this many zero bytes, for its readers' use. */
export const CURSOR_BYTES = 8;

/**
 * A member's use of a room of byte queues, which any thread may join. One member is the keeper: it has news of every
 * close and hold, of every queue with an even key that fills, and, as a negative number, of every member that leaves.
 * If the founder's thread exits, every queue is closed with the code 1.
 */
export interface Mailroom {
  /** The room's id, this member's number, the entries and their bytes ever added to class 0, and each class's bytes. */
  describe(): Float64Array;
  /** Returns the bytes now in the queue, or minus the code that it was closed with. An entry is framed as a record. */
  append(key: number, parts: Uint8Array | readonly Uint8Array[], asEntry: boolean): number;
  /** The oldest batch, which holds whole appends. It stays valid after `pop`. */
  front(key: number): ArrayBuffer | undefined;
  pop(key: number): void;
  /** Fills in the queue's bytes, code and holder, and has the next of these changes reported, once. */
  look(key: number, changes: number, result: Float64Array): void;
  close(key: number, code: number, mode: CloseMode): void;
  /** Queues of the class that are made later are closed too. */
  closeClass(keyClass: number, code: number, mode: CloseMode): void;
  /**
   * False if another member holds the queue. A member that leaves lets go. While a queue with an even key is held, a
   * Keep close of it waits, unless its code is 1.
   */
  hold(key: number, holds: boolean): boolean;
  /** This member is done with the key, or, `forAll`, every member is. */
  erase(key: number, forAll: boolean): void;
  takeNews(): Float64Array;
  keepAlive(alive: boolean): void;
  leave(): void;
}

/** Room 0 founds a new one. It throws if the room has no member left. */
export type MailroomConstructor = new (room: number, isKeeper: boolean, onNews: () => void) => Mailroom;
