import { Kind } from '../wire/fragment.js';

/** Fragments of one lane are delivered in order. A stream's lane is its id, and these are the others. */
export const enum Lane {
  Requests = -1,
  Replies = -2,
  PathTest = -3,
  Stripes = -4,
  Receipts = -5,
  /** No lane: the fragment waits for nothing. */
  Unordered = -6,
  /** No lane: the fragment waits for all before it. */
  Last = -7,
}

export function laneOf(kind: Kind, subject: number): number {
  switch (kind) {
    case Kind.Request:
    case Kind.PutData:
      return Lane.Requests;
    case Kind.GetData:
    case Kind.Reply:
      return Lane.Replies;
    case Kind.Probe:
    case Kind.Ready:
      return Lane.PathTest;
    case Kind.Stripe:
      return Lane.Stripes;
    case Kind.Receipt:
      return Lane.Receipts;
    case Kind.Farewell:
    case Kind.Credit:
    case Kind.Mark:
      return Lane.Unordered;
    case Kind.Close:
    case Kind.Done:
      return Lane.Last;
    default:
      return subject;
  }
}
