import { expect, test } from 'vitest';
import { encodeGet } from '../../../dist/shared/wire/sa-mad.js';

// From the InfiniBand specification's table of the path record. OpenSM ignores several of these, so it cannot tell.
test.each([
  [{ serviceId: 0x8102030405060708n }, [0, 1], 0, '8102030405060708'],
  [{ dgid: 'fe80::1' }, [2], 8, 'fe800000000000000000000000000001'],
  [{ sgid: '::ffff:10.0.0.1' }, [3], 34, 'ffff0a000001'],
  [{ dlid: 0xbfff, slid: 0x0102 }, [4, 5], 40, 'bfff0102'],
  [{ flowLabel: 0xfffff }, [8], 44, '0fffff'],
  [{ hopLimit: 255 }, [9], 47, 'ff'],
  [{ trafficClass: 255, reversible: true, pkey: 0x8002 }, [10, 11, 13], 48, 'ff808002'],
  [{ qosClass: 0xfff }, [14], 52, 'fff0'],
  [{ sl: 0 }, [15], 53, '00'],
  [{ mtuBytes: 4096 }, [16, 17], 54, '85'],
  [{ mtuBytes: 'best' }, [16], 54, 'c0'],
  [{ mtuBytes: { above: 100 } }, [], 54, '00'],
  [{ rateGbps: { above: 99 } }, [18, 19], 55, '09'],
  [{ packetLifetime: { below: 20 } }, [20, 21], 56, '54'],
])('%o sets its own bits of the mask and the record, and no others', (fields, components, at, hex) => {
  const mad = encodeGet(1, fields);
  const record = Buffer.alloc(200);
  record.write(hex, at, 'hex');
  expect(mad.readBigUInt64BE(48)).toBe(components.reduce((mask, bit) => mask | (1n << BigInt(bit)), 0n));
  expect(mad.subarray(56)).toEqual(record);
});
