// The addon's calls that an engine still makes without it. Each is described in addon.ts.
import { type CipherGCM, createCipheriv, createDecipheriv } from 'node:crypto';

const [KEY_BYTES, IV_BYTES, HEADER_BYTES, TAG_BYTES] = [16, 12, 16, 16];

export type AeadArguments = [
  keys: Uint8Array,
  keyAt: number,
  counter: number,
  record: Uint8Array,
  at: number,
  plaintext: Uint8Array,
  plaintextAt: number,
  length: number,
];

/** The nonce is that of RFC 8446, section 5.3. */
function cipherArguments(keys: Uint8Array, keyAt: number, counter: number): ['aes-128-gcm', Buffer, Buffer] {
  const keyAndIv = Buffer.allocUnsafeSlow(KEY_BYTES + IV_BYTES);
  keyAndIv.set(keys.subarray(keyAt, keyAt + keyAndIv.length));
  const counterAt = keyAndIv.length - 8;
  keyAndIv.writeBigUInt64BE(keyAndIv.readBigUInt64BE(counterAt) ^ BigInt(counter), counterAt);
  return ['aes-128-gcm', keyAndIv.subarray(0, KEY_BYTES), keyAndIv.subarray(KEY_BYTES)];
}

export const portable = {
  encrypt(...[keys, keyAt, counter, record, at, plaintext, plaintextAt, length]: AeadArguments): boolean {
    const cipher: CipherGCM = createCipheriv(...cipherArguments(keys, keyAt, counter));
    const bodyAt = at + HEADER_BYTES;
    cipher.setAAD(record.subarray(at, bodyAt));
    record.set(cipher.update(plaintext.subarray(plaintextAt, plaintextAt + length)), bodyAt);
    cipher.final();
    record.set(cipher.getAuthTag(), bodyAt + length);
    return true;
  },

  decrypt(...[keys, keyAt, counter, record, at, plaintext, plaintextAt, length]: AeadArguments): boolean {
    const decipher = createDecipheriv(...cipherArguments(keys, keyAt, counter), { authTagLength: TAG_BYTES });
    const [bodyAt, tagAt] = [at + HEADER_BYTES, at + HEADER_BYTES + length];
    decipher.setAAD(record.subarray(at, bodyAt)).setAuthTag(record.subarray(tagAt, tagAt + TAG_BYTES));
    const unchecked = decipher.update(record.subarray(bodyAt, tagAt));
    try {
      decipher.final();
    } catch {
      plaintext.fill(0, plaintextAt, plaintextAt + length);
      return false;
    }
    plaintext.set(unchecked, plaintextAt);
    return true;
  },

  copy(target: Uint8Array, at: number, source: Uint8Array, from: number, length: number): void {
    target.set(new Uint8Array(source.buffer, source.byteOffset + from, length), at);
  },

  addFloats(target: Uint8Array, source: Uint8Array, width: number): void {
    const Floats: new (buffer: ArrayBufferLike, at: number, count: number) => Float32Array | Float64Array =
      width === 4 ? Float32Array : Float64Array;
    const [sums, terms] = [target, source].map(
      (each) => new Floats(each.buffer, each.byteOffset, source.length / width),
    );
    for (let i = 0; i < terms.length; i++) sums[i] += terms[i];
  },

  descriptorLimit: (): number => Infinity,
  limitUnacknowledged: (): void => undefined,
};
