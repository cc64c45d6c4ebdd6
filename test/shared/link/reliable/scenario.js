// One seed's network, traffic and mishaps.
// To replay a seed: node test/shared/link/reliable/scenario.js SEED
import assert from 'node:assert/strict';
import { fileURLToPath } from 'node:url';
import { Simulation } from './simulation.js';

const SECOND = 1e6;

function drawPath(random) {
  const delayUs = random.pick(10, 200, 2000, 25_000);
  return {
    delayUs,
    loss: random.pick(0, 0.01, 0.1, 0.3, 0.3 * random()),
    burst: random.pick(1, 1, 3, 10),
    duplication: random.pick(0, 0, 0.02, 0.2),
    reordering: random.pick(0, 0, 0.05, 0.5),
    reorderUs: delayUs * random.pick(0.1, 1, 5),
    mtu: random.pick(1260, 1500, 9001),
    bitsPerSecond: random.pick(Infinity, 1e9, 2e7),
    queueBytes: random.pick(30_000, 1e6),
  };
}

function sendSomething(end, random) {
  const length = 8 * random.pick(0, 1, random.below(16), random.below(300), random.below(300), random.below(8192));
  if (random() < 0.1) end.requestFlush();
  else if (random() < 0.01) end.send(random.below(4), 8 * random.below(2 ** 17));
  else end.send(random.below(4), length, 1 + random.below(3));
}

function scheduleMishaps({ clock, random }, end, spanUs) {
  const during = (chance, begin, finish) => {
    if (random() >= chance) return;
    const startUs = random() * spanUs;
    clock.at(startUs, begin);
    clock.at(startUs + random() * spanUs, finish);
  };
  const { host, path } = end;
  const changeMtu = () => (path.mtu = random.pick(1260, 1400, 1500, 9001));
  during(0.3, changeMtu, changeMtu);
  during(
    0.2,
    () => host.setReading(false),
    () => host.setReading(true),
  );
  during(
    0.1,
    () => (path.intercept = () => true),
    () => (path.intercept = () => false),
  );
  during(
    0.1,
    () => (host.refusals = 0.3),
    () => (host.refusals = 0),
  );
}

/** Throws unless everything arrives once and in order, and the links then go quiet. Returns a summary of the run. */
export function runScenario(seed) {
  const simulation = new Simulation(seed);
  const { clock, random, pool } = simulation;
  simulation.interfaceMtu = random.pick(1500, 9001);
  const ends = simulation.addPair(drawPath(random), random.pick(106_496, 2 ** 22));
  const spanUs = random.pick(1000, 50_000, SECOND);
  for (const end of ends) {
    for (let count = random.below(60); count > 0; count--)
      clock.at(random() * spanUs, () => sendSomething(end, random));
    clock.at(spanUs, () => end.close());
    clock.at(spanUs + 100, () => end.host.links.finish(end.link));
    clock.at(spanUs + 100, () => end.host.wakeAt(clock.now));
    scheduleMishaps(simulation, end, spanUs);
  }
  simulation.runFor(300 * SECOND);

  assert.ok(clock.isIdle, 'It has not gone quiet.');
  for (const end of ends) {
    assert.ok(end.isDelivered && end.peer.gotClose, 'Something has not been delivered.');
    assert.equal(end.flushesAcknowledged, end.flushesSent.length);
    assert.ok(end.isFinished, 'A link has not finished.');
  }
  assert.equal(pool.countInUse(), 0);
  const of = ({ receivedBytes, retransmits, path, host }) => ({
    receivedBytes,
    retransmits,
    datagrams: path.datagrams,
    drops: host.drops.read(),
  });
  return { endUs: clock.now, ends: ends.map(of) };
}

if (process.argv[1] === fileURLToPath(import.meta.url)) console.dir(runScenario(Number(process.argv[2])), { depth: 3 });
