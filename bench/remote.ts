// One device between two real hosts: `remote.js serve HOST DEVICE` on one, `remote.js HOST:PORT DEVICE` on the other.
import { createEngine } from 'shardwire';
import { Bench } from 'tinybench';
import { Payloads } from './payloads.js';
import { digits } from './report.js';

const MESSAGE_BYTES = 1 << 20;
const BATCH = 16;

async function serve(host: string, device: string): Promise<void> {
  const engine = await createEngine({ devices: [device] });
  const payloads = new Payloads(MESSAGE_BYTES);
  const listener = await engine.listen({ host, insecure: true }, (connection) => {
    connection.stream().onView((message) => payloads.check(message));
    void listener.close();
  });
  console.log(`Listening on port ${listener.port}.`);
}

async function measure(address: string, device: string): Promise<void> {
  const engine = await createEngine({ devices: [device] });
  const stream = (await engine.connect(address)).stream();
  const payloads = new Payloads(MESSAGE_BYTES);
  const bench = new Bench({ time: 5000, iterations: 1, warmupTime: 2000, warmupIterations: 1, throws: true });
  const sendBatch = async (): Promise<void> => {
    for (let count = 0; count < BATCH; count++) if (!stream.send(payloads.next())) await stream.drain();
  };
  const [{ result }] = await bench.add('send', sendBatch, { async: true }).run();
  await engine.close();
  if (result.state !== 'completed') throw new Error(`The measurement ended as ${result.state}.`);
  console.log(`${device}, messages of 1 MiB: ${digits((1000 * BATCH) / result.latency.mean)} MiB/s`);
}

const args = process.argv.slice(2);
if (args[0] === 'serve' && args.length === 3) {
  await serve(args[1], args[2]);
} else if (args.length === 2) {
  await measure(args[0], args[1]);
} else {
  console.error('Usage: remote.js serve HOST DEVICE, or remote.js HOST:PORT DEVICE');
  process.exitCode = 2;
}
