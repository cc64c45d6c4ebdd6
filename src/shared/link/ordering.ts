import { Kind } from '../wire/fragment.js';

/** Fragments of one lane are delivered in order. A stream's lane is its id, and these are the others. */
export const enum Ordering {
  Requests = -1,
  Replies = -2,
  PathTest = -3,
  Stripes = -4,
  StripeAcks = -5,
  /** No lane: the fragment waits for nothing. */
  Unordered = -6,
  /** No lane: the fragment waits for all before it. */
  Last = -7,
}

export function orderingOf(kind: Kind, subject: number): number {
  switch (kind) {
    case Kind.Request:
    case Kind.PutData:
      return Ordering.Requests;
    case Kind.GetData:
    case Kind.Reply:
      return Ordering.Replies;
    case Kind.Probe:
    case Kind.Ready:
      return Ordering.PathTest;
    case Kind.Stripe:
      return Ordering.Stripes;
    case Kind.StripeAck:
      return Ordering.StripeAcks;
    case Kind.Fin:
    case Kind.Credit:
    case Kind.FlushRequest:
      return Ordering.Unordered;
    case Kind.Close:
    case Kind.Done:
      return Ordering.Last;
    default:
      return subject;
  }
}
