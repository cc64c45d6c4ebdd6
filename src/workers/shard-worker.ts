import { setTimeout as sleep } from 'node:timers/promises';
import { expose } from 'comlink';
import { findDevice } from '../shared/devices/index.js';
import { Drops } from '../shared/link/drops.js';
import { Doorbell } from '../shared/memory/doorbell.js';
import { Layout } from '../shared/memory/layout.js';
import { FragmentPool } from '../shared/memory/pool.js';
import { addon } from '../shared/native/addon.js';
import { Driver } from '../shared/shard/driver.js';
import { Shard } from '../shared/shard/shard.js';
import type { ShardControl, ShardTask } from './control.js';
import { Hubs } from './hubs.js';
import { ShardRunner } from './shard-runner.js';

/** piscina's one task. It returns at once, since a pending task would keep the process alive. */
export default function startShard(task: ShardTask): void {
  const { deviceKind, owner, poller, alarm, station, spinUs } = task;
  const device = findDevice(deviceKind);
  if (!device) throw new Error(`There is no ${deviceKind} device.`);
  if (!device.openMemory) addon.enableFencing();
  const pool = new FragmentPool(new Layout(task.poolBuffer));
  const readerDoorbell = new Doorbell(task.readerDoorbell.fd, task.readerDoorbell.armed);
  const parts = {
    device,
    pool,
    owner,
    poller,
    alarm,
    station,
    drops: new Drops(task.dropsBuffer),
    spinUs,
    readerDoorbell,
  };
  const shard = new Shard(new Layout(task.shardBuffer), parts);
  const driver = new Driver(new Doorbell(task.workerDoorbellFd, shard.workerArmed));
  const runner = new ShardRunner(shard, driver);
  const hubs = new Hubs(shard, driver);

  const control: ShardControl = {
    addLink: (link, endpoint, patience) => runner.change(() => shard.addLink(link, endpoint, patience)),
    finishLink: (link) => runner.change(() => shard.finishLink(link)),
    startHub: (link, order) => runner.change(() => hubs.start(link, order)),
    async dropLink(link) {
      await hubs.stop(link);
      runner.change(() => shard.dropLink(link));
      while (shard.mustQuiesce && !runner.change(() => shard.quiesceLink(link))) await sleep(1);
    },
    tryDropExposure: (slot, patient) => runner.change(() => shard.tryDropExposure(slot, patient)),
  };
  expose(control, task.controlPort);
}
