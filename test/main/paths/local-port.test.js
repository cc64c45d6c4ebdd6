import { expect, test } from 'vitest';
import { choosePort } from '../../../dist/main/paths/local-port.js';

test("a RoCE source is of the destination's IP version, even if a GID of the other is nearer", () => {
  const ports = ['::ffff:192.0.2.1', 'fd00::1'].map((gid) => ({ kind: 'roce', isActive: true, gid }));
  expect(choosePort(ports, { dgid: '2001:db8::1' }).gid).toBe('fd00::1');
  expect(choosePort(ports, { dgid: '::ffff:198.51.100.1' }).gid).toBe('::ffff:192.0.2.1');
});
