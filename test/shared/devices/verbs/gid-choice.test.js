import { expect, test } from 'vitest';
import { runProgram } from '../../../support/peer.js';

const inDist = (path) => String(new URL(`../../../../dist/shared/${path}`, import.meta.url));

// Soft-RoCE has no v1 GIDs, so the guest cannot show this. Here the addon lists a port as a real adapter does.
test('GIDs are ranked by RoCE version, the address of the handshake and IPv4, unless one is named', async () => {
  const program = async ({ load }, { native, ports, gid }) => {
    const asModule = (source) => `data:text/javascript,${encodeURIComponent(source)}`;
    const standIn = asModule(`export * from '${native}?real'; export const verbs = () => globalThis.adapter;`);
    (await load('node:module')).register(
      asModule(`export async function resolve(name, context, next) {
        const found = await next(name, context);
        return found.url === '${native}' ? { url: ${JSON.stringify(standIn)} } : found;
      }`),
    );
    const [{ chooseLocalGid }, { bytesOfGid }] = await Promise.all([ports, gid].map(load));
    const GidType = { RoceV1: 1, RoceV2: 2 };
    const gids = ['fe80::1', 'fd00::1', '::ffff:192.0.2.1', '::ffff:198.51.100.1']
      .flatMap((text) => [GidType.RoceV1, GidType.RoceV2].map((type) => ({ text, type })))
      .map(({ text, type }, index) => ({ index, type, bytes: bytesOfGid(text) }));
    globalThis.adapter = {
      listPorts: async () => ({ ports: [{ adapter: 'mlx5_0', number: 1, isActive: true, gids }] }),
    };
    const choose = async (localAddress, deviceName, peer) =>
      (await chooseLocalGid({ localAddress, deviceName }, peer)).gidIndex;
    const chosen = {
      handshake: [await choose('198.51.100.1'), await choose('fd00::1')],
      elsewhere: await choose('127.0.0.1'),
      nearPeer: await choose('127.0.0.1', undefined, { gid: '::ffff:198.51.100.9', gidType: GidType.RoceV2 }),
      olderPeer: await choose('192.0.2.1', undefined, { gid: 'fe80::9', gidType: GidType.RoceV1 }),
      named: await choose('192.0.2.1', 'mlx5_0:1:2'),
    };
    console.log(JSON.stringify(chosen));
  };
  const modules = {
    native: inDist('native/verbs.js'),
    ports: inDist('devices/verbs/ports.js'),
    gid: inDist('wire/gid.js'),
  };
  const { status, stdout, stderr } = await runProgram(program, modules);
  expect(status, stderr).toBe(0);
  expect(JSON.parse(stdout)).toEqual({ handshake: [7, 3], elsewhere: 5, nearPeer: 7, olderPeer: 0, named: 2 });
});
