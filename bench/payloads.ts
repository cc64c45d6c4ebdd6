/** Messages cycle through this many different contents, so that a lost, repeated or misplaced one shows. */
const VARIANTS = 3;
/** A prime, so that every variant has its turn. */
const FULL_CHECK_EVERY = 61;
const PAGE_BYTES = 4096;

const variantsBySize = new Map<number, Uint8Array[]>();

function makeVariants(messageBytes: number): Uint8Array[] {
  return Array.from({ length: VARIANTS }, (_, variant) => {
    const message = Buffer.alloc(messageBytes);
    for (let at = 0; at < messageBytes; at++) message[at] = (Math.imul(at + 1, 0x9e3779b1) >> 24) + 85 * variant;
    return message;
  });
}

/** The messages of one size, the same in both processes. */
export class Payloads {
  private readonly variants: Uint8Array[];
  private sent = 0;
  private expected = 0;
  private untilFullCheck = 1;

  constructor(readonly messageBytes: number) {
    this.variants = variantsBySize.get(messageBytes) ?? makeVariants(messageBytes);
    variantsBySize.set(messageBytes, this.variants);
  }

  next(): Uint8Array {
    const message = this.variants[this.sent];
    this.sent = this.sent === VARIANTS - 1 ? 0 : this.sent + 1;
    return message;
  }

  /** Checks each message's length, last byte and a byte of each page, and every byte of some. */
  check(message: Uint8Array): void {
    const expected = this.variants[this.expected];
    this.expected = this.expected === VARIANTS - 1 ? 0 : this.expected + 1;
    const { length } = expected;
    let good = message.length === length && message[length - 1] === expected[length - 1];
    for (let at = 0; at < length; at += PAGE_BYTES) good &&= message[at] === expected[at];
    if (--this.untilFullCheck === 0) {
      this.untilFullCheck = FULL_CHECK_EVERY;
      good &&= Buffer.compare(message, expected) === 0;
    }
    if (!good) throw new Error(`A message of ${length} bytes arrived damaged or out of order.`);
  }
}
