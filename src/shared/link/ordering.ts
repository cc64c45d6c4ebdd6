import { Kind } from '../wire/fragment.js';

/**
 * Fragments with the same ordering are delivered in the order sent. A stream's ordering is its id; these are the rest.
 */
export const enum Ordering {
  Requests = -1,
  Replies = -2,
  PathTest = -3,
  Stripes = -4,
  StripeAcks = -5,
  /** The fragment may overtake any other. */
  Unordered = -6,
  /** The fragment is delivered only after all that were sent before it. */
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
