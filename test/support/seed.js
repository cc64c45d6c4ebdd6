/** Options for fast-check. Runs are the same every time, unless SEED names another. */
export const SEEDED = { seed: Number(process.env.SEED ?? 20_261_225), numRuns: Number(process.env.RUNS ?? 200) };
