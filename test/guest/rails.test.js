// Runs inside test/lab/rdma-vm. A second cable joins rxe2 (10.78.0.1) and rxe3 (10.78.0.2).
import { execSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { afterAll, beforeAll, expect, test } from 'vitest';
import { connectPeers, Traffic } from '../support/failover.js';
import { Peer } from '../support/peer.js';

const TIMEOUT_MS = 4000;
/** Busy traffic takes all of the guest's processor and builds a backlog, so it runs only while a cut strikes. */
const PAUSE_MS = { busy: 30, calm: 150 };
const CUTS = {
  down: ['ip link set DEV down', 'ip link set DEV up'],
  silent: ['tc qdisc add dev DEV root netem loss 100%', 'tc qdisc del dev DEV root'],
};
const run = (command, rail) => execSync(command.replace('DEV', `veth${2 * rail}`));
const packetsOf = (adapter) => Number(readFileSync(`/sys/class/infiniband/${adapter}/ports/1/hw_counters/rcvd_pkts`));

let client, server;
beforeAll(async () => {
  execSync(`modprobe sch_netem
    ip link add veth2 mtu 9000 type veth peer name veth3 mtu 9000
    for end in 2 3; do ip address add 10.78.0.$((end - 1))/24 dev veth$end; ip link set veth$end up; done
    for end in 2 3; do rdma link add rxe$end type rxe netdev veth$end; done`);
  const start = (...adapters) =>
    new Peer().listen({ devices: adapters.map((name) => `verbs:${name}`), rails: 2, peerTimeoutMs: TIMEOUT_MS });
  // The listener names its ports in another order, and has to pair them by their addresses.
  [client, server] = await Promise.all([start('rxe0', 'rxe2'), start('rxe3', 'rxe1')]);
}, 240_000);

afterAll(async () => {
  await Promise.all([client.kill(), server.kill()]);
  execSync('rdma link delete rxe2; rdma link delete rxe3; ip link delete veth2');
});

async function startTraffic() {
  await connectPeers(client, server, server.address);
  const traffic = await Traffic.start(client, server, 200_000, PAUSE_MS.calm);
  await traffic.untilAllCarry();
  const [{ links }] = await traffic.look();
  return { traffic, cableOf: (rail) => ({ 'rxe0:1': 0, 'rxe2:1': 1 })[links[rail].port] };
}

test('two verbs rails lose, repeat and reorder nothing in five cuts', { timeout: 600_000 }, async () => {
  const { traffic, cableOf } = await startTraffic();
  for (const [rail, how] of [
    [0, 'down'],
    [1, 'silent'],
    [0, 'silent'],
    [1, 'down'],
    [0, 'down'],
  ]) {
    await traffic.setPause(PAUSE_MS.busy);
    await traffic.untilAllCarry();
    run(CUTS[how][0], cableOf(rail));
    await traffic.until(({ links }) => !links[rail].up);
    await traffic.setPause(PAUSE_MS.calm);
    await traffic.untilCarriedWithout(rail);
    run(CUTS[how][1], cableOf(rail));
    await traffic.untilAllCarry();
  }
  const links = (await traffic.finish()).flatMap(({ links }) => links);
  expect(links.reduce((sum, { retransmits }) => sum + retransmits, 0)).toBeGreaterThan(0);
  for (const adapter of ['rxe2', 'rxe3']) expect(packetsOf(adapter)).toBeGreaterThan(100);
});

test('two verbs rails that are both cut lose the peer within peerTimeoutMs', async () => {
  await startTraffic();
  for (const cable of [0, 1]) run(CUTS.silent[0], cable);
  const cutAt = performance.now();
  const codes = await Promise.all(
    [client, server].map((side) => side.run(async ({ connection }) => (await connection.closed).code)),
  );
  const tookMs = performance.now() - cutAt;
  for (const cable of [0, 1]) run(CUTS.silent[1], cable);
  expect(codes).toEqual(['ERR_PEER_LOST', 'ERR_PEER_LOST']);
  expect(tookMs).toBeLessThan(TIMEOUT_MS);
});
