// What a send allocates, and what one write of 1 GiB takes of memory and of the two event loops.
import { fork } from 'node:child_process';
import { once } from 'node:events';
import { options } from '../options.js';
import { beginSection, keep } from '../record.js';
import { printTable, withSpread } from '../report.js';

export type Footprint = Record<string, [value: number, unit: string]>;

/** In new processes, since a peak of memory cannot be reset. */
async function measureOnce(device: string): Promise<Footprint> {
  const start = (...args: string[]): ReturnType<typeof fork> =>
    fork(new URL('footprint-side.js', import.meta.url), [device, ...args], { execArgv: ['--expose-gc'] });
  const receiver = start();
  const [address] = (await once(receiver, 'message')) as [string];
  const sides = [start(address), receiver];
  const reports = (await Promise.all(sides.map((side) => once(side, 'message')))) as [Footprint][];
  for (const side of sides) side.disconnect();
  await Promise.all(sides.map((side) => once(side, 'exit')));
  return { ...reports[0][0], ...reports[1][0] };
}

export async function measureFootprint(device: string): Promise<void> {
  beginSection(`${device}'s footprint, on loopback`);
  const rounds: Footprint[] = [];
  for (let round = 0; round < options.rounds; round++) rounds.push(await measureOnce(device));
  const rows = Object.entries(rounds[0]).map(([title, [, unit]]) => {
    const values = rounds.map((footprint) => footprint[title][0]);
    keep(`shardwire ${device}`, title, unit, values);
    return [title, withSpread(values, ` ${unit}`)];
  });
  printTable(rows);
}
