/*
 * ibacm's format `opensm_full_v1`: for each port of the subnet a heading, and a row for each LID that it may reach.
 *
 *   Channel Adapter 0x0000000000100003, base LID 12, LMC 2, port 1
 *   0x0010 : 0 : 4 : 3         the LID, the SL, and the codes of the MTU and the rate
 *   0x0014 : UNREACHABLE
 */
import { CODE_MASK, SCALES } from '../../shared/wire/path-record.js';
import { BadLine, quoted, readLines } from './lines.js';
import { LAST_UNICAST_LID } from './query.js';

/** Counts only the routes that are kept. */
const MAX_ROUTES = 1_000_000;
const HEADING =
  /^(?:channel\s+adapter|switch|router)\s+(?:0x)?([\da-f]{1,16})\s*,.*?\bbase\s+lid\s+([^\s,]+)(?:.*?\blmc\s+([^\s,]+))?/i;

export interface Route {
  readonly sl: number;
  readonly mtuBytes: number;
  readonly rateGbps: number;
}

export interface Section {
  readonly guid: bigint;
  readonly lid: number;
  readonly lmc: number | undefined;
  /** By LID. */
  readonly routes: Map<number, Route>;
}

/** Checks every line, but keeps only the routes of the ports that `isWanted`: a whole subnet has very many. */
export async function readRouteFile(file: string, isWanted: (guid: bigint) => boolean): Promise<Section[]> {
  const byLid = new Map<number, Section>();
  const guids = new Set<bigint>();
  const kinds = new Map<string, Route>();
  let section: Section | undefined;
  let keeps = false;
  let count = 0;
  await readLines('route file', file, (line) => {
    if (/^[a-z]/i.test(line)) {
      section = readHeading(line);
      if (byLid.has(section.lid) || guids.has(section.guid))
        throw new BadLine('an earlier heading has the same LID or GUID');
      byLid.set(section.lid, section);
      guids.add(section.guid);
      keeps = isWanted(section.guid);
      return;
    }
    const [lid, ...rest] = line.split(':').map((field) => field.trim());
    const kind = rest.join(' : ');
    const route = /^unreachable$/i.test(kind) ? undefined : (kinds.get(kind) ?? readRoute(line, rest));
    const dlid = readNumber('LID', lid, 1, LAST_UNICAST_LID);
    if (!section) throw new BadLine('a row comes before the first heading');
    if (!keeps || !route) return;
    if (section.routes.has(dlid)) throw new BadLine(`this port has an earlier row for LID ${dlid}`);
    if (++count > MAX_ROUTES) throw new BadLine(`there are more than ${MAX_ROUTES} routes to keep`);
    kinds.set(kind, route);
    section.routes.set(dlid, route);
  });
  return [...byLid.values()];
}

function readHeading(line: string): Section {
  const [, guid, lid, lmc] = (HEADING.exec(line) ?? []) as (string | undefined)[];
  if (guid === undefined || lid === undefined) {
    throw new BadLine(`${quoted(line)} is not a heading like "Channel Adapter 0x<GUID>, base LID <number>"`);
  }
  return {
    guid: BigInt(`0x${guid}`),
    lid: readNumber('LID', lid, 1, LAST_UNICAST_LID),
    lmc: lmc === undefined ? undefined : readNumber('LMC', lmc, 0, 7),
    routes: new Map(),
  };
}

function readRoute(line: string, fields: readonly string[]): Route {
  if (fields.length !== 3)
    throw new BadLine(`${quoted(line)} is not "<LID> : <SL> : <MTU> : <rate>" or "<LID> : UNREACHABLE"`);
  return {
    sl: readNumber('SL', fields[0], 0, 15),
    mtuBytes: readCode('MTU', fields[1], SCALES.mtuBytes.values),
    rateGbps: readCode('rate', fields[2], SCALES.rateGbps.values),
  };
}

/** A code may come with its selector's bits. */
function readCode(what: string, text: string, values: readonly (number | undefined)[]): number {
  const value = Number(text) < 256 ? values[readNumber(what, text, 0, 255) & CODE_MASK] : undefined;
  if (value !== undefined) return value;
  throw new BadLine(
    `the ${what} ${quoted(text)} is not one of InfiniBand's codes, ${values.findIndex(Boolean)} to ${values.length - 1}`,
  );
}

function readNumber(what: string, text: string, min: number, max: number): number {
  const value = /^(0x[\da-f]+|\d+)$/i.test(text) ? Number(text) : NaN;
  if (!(value >= min && value <= max))
    throw new BadLine(`the ${what} ${quoted(text)} is not a number from ${min} to ${max}`);
  if (/^0\d/.test(text) && value > 9)
    throw new BadLine(`ibacm would read the ${what} ${text} as octal: write ${value}, or 0x and hex digits`);
  return value;
}
