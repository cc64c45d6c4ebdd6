/** A shorter run is still warming up. */
const MIN_SAMPLES = 40;

const medianMib = (sizes) => Math.round(sizes.toSorted((a, b) => a - b)[sizes.length >> 1] / 2 ** 20);

/** From samples of resident bytes: how much the last quarter of a run is above the second. */
export function growthOf(sizes) {
  if (sizes.length < MIN_SAMPLES) return { mib: 0, text: 'Too short to judge memory.' };
  const quarters = [0, 1, 2, 3].map((at) =>
    medianMib(sizes.slice((at * sizes.length) / 4, ((at + 1) * sizes.length) / 4)),
  );
  return { mib: quarters[3] - quarters[1], text: `Memory by quarter: ${quarters.join(', ')} MiB.` };
}
