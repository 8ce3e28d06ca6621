/**
 * A table as a grid of levels, one for each pixel column and band of rows.
 *
 * A level is log2 of a value, or one of the codes below. They are ordered so that whenever steps or
 * layers share a cell, taking the largest keeps a spike, an inf or a NaN in sight.
 */
import { MARK_INF, MARK_NAN } from "../state/protocol";
import type { Table, TableRow } from "../state/table";
import { share } from "./axis";
import type { Layer } from "./layers";
import type { Range } from "./series";

export const EMPTY = -20_000;
export const ZERO = -10_000;
export const INF = 10_000;
export const NAN = 20_000;

export interface Grid {
  /** For each pixel column, the level of each band; null where there is no data. */
  columns: (Float32Array | null)[];
  bands: number;
}

/** Turns rows into bands. It remembers them, so an update costs only its new rows. */
export class Bands {
  private readonly known = new WeakMap<TableRow, Float32Array>();

  /** `bases` holds, by column, the value that levels are relative to. */
  constructor(
    private readonly layers: readonly Layer[],
    readonly count: number,
    private readonly bases: ArrayLike<number> | null = null,
  ) {}

  of(row: TableRow): Float32Array {
    const known = this.known.get(row);
    if (known) return known;
    const levels = new Float32Array(this.count).fill(EMPTY);
    this.layers.forEach(({ columns }, i) => {
      const band = Math.floor((i * this.count) / this.layers.length);
      for (const column of columns) {
        const value = (row.high[column] ?? Number.NaN) / (this.bases?.[column] || 1);
        levels[band] = Math.max(levels[band] as number, levelOf(value, row.marks[column] ?? 0));
      }
    });
    this.known.set(row, levels);
    return levels;
  }
}

function levelOf(value: number, marks: number): number {
  if (marks & MARK_NAN) return NAN;
  if (marks & MARK_INF) return INF;
  if (Number.isNaN(value)) return EMPTY;
  return value ? Math.log2(Math.abs(value)) : ZERO;
}

/** Each column's first value that is finite and not zero; 0 if it has none yet. */
export function firstValues({ names, rows }: Table): number[] {
  return names.map((_, column) => rows.find((row) => row.high[column])?.high[column] ?? 0);
}

/** A row reaches halfway to its neighbours, and the last one reaches to step `end`. */
export function gridOf(
  rows: readonly TableRow[],
  bands: Bands,
  range: Range,
  width: number,
  end: number,
): Grid {
  const columns = new Array<Float32Array | null>(width).fill(null);
  const pixel = (step: number) => share(range, step) * width;
  rows.forEach((row, i) => {
    const [before, after] = [rows[i - 1], rows[i + 1]];
    const from = pixel(before ? (before.last + row.first) / 2 : row.first - 0.5);
    const to = pixel(after ? (row.last + after.first) / 2 : Math.max(row.last + 0.5, end));
    if (to <= 0 || from >= width) return;
    const start = Math.min(Math.max(Math.round(from), 0), width - 1);
    const stop = Math.min(Math.max(Math.round(to), start + 1), width);
    const levels = bands.of(row);
    const shared = columns[start];
    columns.fill(levels, start, stop);
    if (!shared) return;
    const merged = shared.slice();
    for (let band = 0; band < merged.length; band++) {
      if ((levels[band] as number) > (merged[band] as number))
        merged[band] = levels[band] as number;
    }
    columns[start] = merged;
  });
  return { columns, bands: bands.count };
}

export interface Scale {
  /** The levels at the two ends of the colour ramp; null if there are only marks. */
  range: Range | null;
  /** Whether some levels lie beyond each end. */
  clipped: [below: boolean, above: boolean];
  /** The codes that the grid holds. */
  codes: Set<number>;
}

/** Covers the grid's levels, but for outliers that would wash all the rest into one colour. */
export function scaleOf({ columns }: Grid, centred: boolean): Scale {
  const codes = new Set<number>();
  const sample: number[] = [];
  let [min, max, seen] = [Infinity, -Infinity, 0];
  const distinct = [...new Set(columns)].filter((levels) => levels !== null);
  const stride = Math.floor((distinct.length * (distinct[0]?.length ?? 0)) / 2000) | 1;
  for (const levels of distinct) {
    for (let band = 0; band < levels.length; band++) {
      const level = levels[band] as number;
      if (level <= ZERO || level >= INF) codes.add(level);
      else {
        if (level < min) min = level;
        if (level > max) max = level;
        if (seen++ % stride === 0) sample.push(level);
      }
    }
  }
  if (!sample.length) return { range: null, clipped: [false, false], codes };
  const sorted = Float32Array.from(sample).sort();
  const quantile = (q: number) => sorted[Math.round(q * (sorted.length - 1))] as number;
  const reach = Math.max((quantile(0.85) - quantile(0.15)) * 0.75, 2);
  let [low, high] = [Math.max(min, quantile(0.15) - reach), Math.min(max, quantile(0.85) + reach)];
  if (centred) high = Math.max(-low, high, 1 / 64);
  if (centred) low = -high;
  else if (high - low < 1 / 32) [low, high] = [low - 1 / 64, high + 1 / 64];
  return { range: [low, high], clipped: [min < low, max > high], codes };
}

/** Scalars that were logged one per layer, as one table. */
export function joinTables(members: ReadonlyMap<string, Table>): Table {
  const names = Array.from(members.keys(), (name) => name.replaceAll("/", "."));
  const rows = new Map<number, TableRow & { low: Float64Array }>();
  [...members.values()].forEach((table, column) => {
    for (const { first, low, marks } of table.rows) {
      let row = rows.get(first);
      if (!row) {
        const values = new Float64Array(names.length).fill(Number.NaN);
        row = {
          first,
          last: first,
          low: values,
          high: values,
          marks: new Uint8Array(names.length),
        };
        rows.set(first, row);
      }
      row.low[column] = low[0] as number;
      row.marks[column] = marks[0] as number;
    }
  });
  return {
    names,
    columns: new Map(names.map((name, i) => [name, i])),
    rows: [...rows.values()].sort((a, b) => a.first - b.first),
  };
}
