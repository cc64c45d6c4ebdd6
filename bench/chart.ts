// `node bench/dist/chart.js FIGURES.json > CHART.svg`: the peers suite's headline figures as bars, with their range.
import { readFileSync } from 'node:fs';
import { BANDWIDTH, type Metric, RATE, ROUND_TRIP } from './metrics.js';
import type { Series } from './record.js';
import { digits, median } from './report.js';

const METRICS = [RATE, BANDWIDTH, ROUND_TRIP];
const NAME_WIDTH = 180;
const PANEL_WIDTH = 250;
const BAR_WIDTH = 180;
const ROW_HEIGHT = 20;

const text = (x: number, y: number, content: string, style = ''): string =>
  `<text x="${x}" y="${y}"${style}>${content}</text>`;

function drawPanel(all: readonly Series[], names: readonly string[], metric: Metric, x: number, top: number): string[] {
  const shown = all.filter((series) => series.metric === metric.title && names.includes(series.contender));
  const scale = BAR_WIDTH / Math.max(...shown.flatMap(({ values }) => values));
  const at = (value: number): string => (x + value * scale).toFixed(1);
  const heading = `${metric.title}, ${metric.unit}${metric === ROUND_TRIP ? ' (less is better)' : ''}`;
  return [
    text(x, top - 6, heading, ' fill="#555"'),
    ...shown.flatMap(({ contender, values }) => {
      const y = top + names.indexOf(contender) * ROW_HEIGHT;
      const fill = contender.startsWith('shardwire') ? '#0b6bcb' : '#aab2bb';
      return [
        `<rect x="${x}" y="${y + 3}" width="${(median(values) * scale).toFixed(1)}" height="14" fill="${fill}"/>`,
        `<path d="M${at(Math.min(...values))} ${y + 10}H${at(Math.max(...values))}" stroke="#222"/>`,
        text(Number(at(Math.max(...values))) + 5, y + 14, digits(median(values))),
      ];
    }),
  ];
}

const { machine, series } = JSON.parse(readFileSync(process.argv[2], 'utf8')) as { machine: string; series: Series[] };
const shapes: string[] = [];
let top = 0;
for (const section of new Set(series.map((each) => each.section).filter((title) => title.includes('peers')))) {
  const own = series.filter((each) => each.section === section);
  // A copy would dwarf the rest.
  const names = [...new Set(own.map(({ contender }) => contender))].filter((name) => name !== 'a plain copy');
  shapes.push(text(10, top + 24, section, ' font-weight="bold" font-size="14"'));
  top += 52;
  shapes.push(...names.map((name, row) => text(10, top + row * ROW_HEIGHT + 14, name)));
  METRICS.forEach((metric, column) =>
    shapes.push(...drawPanel(own, names, metric, NAME_WIDTH + column * PANEL_WIDTH, top)),
  );
  top += names.length * ROW_HEIGHT + 8;
}
shapes.push(text(10, top + 18, `Medians, and a line for the range. ${machine}`, ' fill="#555"'));
const size = `width="${NAME_WIDTH + METRICS.length * PANEL_WIDTH}" height="${top + 30}"`;
console.log(`<svg xmlns="http://www.w3.org/2000/svg" ${size} font-family="sans-serif" font-size="12">`);
console.log([`<rect ${size} fill="#fff"/>`, ...shapes, '</svg>'].join('\n'));
