// Tensors go to a pool of model processes. Each request has a stream of its own, and a deadline.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { createEngine } from 'shardwire';

const engine = await createEngine();
// A received message starts on an 8-byte boundary, so this needs no copy.
const floatsOf = (bytes) => new Float32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4);

if (process.argv[2] === 'model') {
  const listener = await engine.listen({}, (connection) => {
    connection.onStream((stream) =>
      stream.onView((request) => {
        const tensor = floatsOf(request);
        // This model never finishes a tensor that starts below zero.
        if (tensor[0] >= 0) stream.send(tensor.map((value) => 2 * value));
      }),
    );
    listener.close();
  });
  process.send(listener.address, () => process.disconnect());
} else {
  const startModel = async () => {
    const [address] = await once(fork(fileURLToPath(import.meta.url), ['model']), 'message');
    return engine.connect(address);
  };
  const models = await Promise.all([startModel(), startModel()]);

  const infer = async (model, tensor, timeoutMs) => {
    const stream = model.openStream();
    const timer = setTimeout(() => stream.destroy(), timeoutMs);
    try {
      await stream.write(tensor);
      for await (const reply of stream) return floatsOf(reply);
    } finally {
      clearTimeout(timer);
      stream.destroy();
    }
  };

  const requests = [1, 2, -3, 4].map((value, index) =>
    infer(models[index % models.length], new Float32Array(3 * 224 * 224).fill(value), 2000).then(
      (result) => `${value} gave ${result.at(-1)}`,
      (error) => `${value} was given up (${error.code})`,
    ),
  );
  console.log((await Promise.all(requests)).join('\n'));
  await engine.close();
}
