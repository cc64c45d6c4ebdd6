// Heat spreads along a rod, of which each rank holds a piece. Run it with: mpiexec -n 4 node examples/halo.js
import { createEngine, joinGroup } from 'shardwire';

const CELLS = 1000;
const STEPS = 200;
const [TO_LEFT, TO_RIGHT] = [0, 1];

/** Cells `from` up to `to`, between two halo cells that mirror the neighbours' edges. */
const pieceOf = (from, to) => Float64Array.from({ length: to - from + 2 }, (_, at) => (from + at) % 17);
const smooth = (cells) =>
  cells.map((own, at) => (at > 0 && at < cells.length - 1 ? (cells[at - 1] + own + cells[at + 1]) / 3 : own));

const engine = await createEngine();
const group = await joinGroup(engine);
const { rank, size } = group;

async function swapEdge(neighbour, edge, sendTag, receiveTag) {
  await group.send(neighbour, sendTag, edge);
  return (await group.receive({ from: neighbour, tag: receiveTag })).data.readDoubleLE();
}

let cells = pieceOf(Math.floor((rank * CELLS) / size), Math.floor(((rank + 1) * CELLS) / size));
for (let step = 0; step < STEPS; step++) {
  cells = smooth(cells);
  [cells[0], cells[cells.length - 1]] = await Promise.all([
    rank > 0 ? swapEdge(rank - 1, cells.subarray(1, 2), TO_LEFT, TO_RIGHT) : cells[0],
    rank < size - 1 ? swapEdge(rank + 1, cells.subarray(-2, -1), TO_RIGHT, TO_LEFT) : cells.at(-1),
  ]);
}

const rod = Buffer.concat(await group.allGather(cells.subarray(1, -1)));
const devices = await group.allGather(rank < size - 1 ? (await group.peer(rank + 1)).device : '');
if (rank === 0) {
  let whole = pieceOf(0, CELLS);
  for (let step = 0; step < STEPS; step++) whole = smooth(whole);
  if (!rod.equals(Buffer.from(whole.slice(1, -1).buffer))) throw new Error('The pieces differ from the whole.');
  console.log(`${size} ranks agree with one. Between neighbours: ${devices.join(' ').trim() || 'nothing'}`);
}
await engine.close();
