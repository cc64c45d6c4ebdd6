import type { Layout } from '../../memory/layout.js';
import { Table } from '../../memory/table.js';

export const enum Gauge {
  Up,
  BytesSent,
  Retransmits,
  RoundTripUs,
  WindowBytes,
  Width,
}

/** Statistics, with a row for each of a bond's rails. The bond's worker writes them, and the engine thread reads. */
export type Gauges = Table<Gauge>;

export function openGauges(layout: Layout, rails: number): Gauges {
  return new Table(layout, rails, Gauge.Width);
}
