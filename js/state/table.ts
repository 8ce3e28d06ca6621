/** One metric over time: a column for each name, and a row for each step or bucket of steps. */
import type { SeriesFrame } from "./protocol";

export interface TableRow {
  /** The steps that the row covers; equal unless it is a thinned bucket. */
  first: number;
  last: number;
  /** By column, the range of finite values, or NaN if none. Columns added later are missing. */
  low: ArrayLike<number>;
  high: ArrayLike<number>;
  /** By column, `MARK_NAN` and `MARK_INF`. NaN in `low` with no mark is a gap. */
  marks: Uint8Array;
}

/** Never changed in place: an update makes a new table that shares the old rows. */
export interface Table {
  names: readonly string[];
  columns: ReadonlyMap<string, number>;
  rows: readonly TableRow[];
}

/** The table after a frame. It is unchanged if the frame's column names were missed. */
export function updateTable(table: Table | undefined, frame: SeriesFrame): Table | undefined {
  const names = frame.names ?? table?.names;
  if (!names || names.length * frame.first.length !== frame.low.length) return table;
  const rows = (table?.rows ?? []).filter((row) => row.last < frame.since);
  frame.first.forEach((first, i) => {
    const [start, end] = [i * names.length, (i + 1) * names.length];
    const low = frame.low.subarray(start, end);
    const high = frame.high?.subarray(start, end) ?? low;
    const marks = frame.marks.subarray(start, end);
    rows.push({ first, last: frame.last[i] ?? first, low, high, marks });
  });
  const columns =
    table && !frame.names ? table.columns : new Map(names.map((name, i) => [name, i]));
  return { names, columns, rows };
}
