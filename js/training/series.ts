/** One column of a table as arrays, and the arithmetic that charts do on it. */
import { MARK_INF, MARK_NAN, MARK_NEGATIVE } from "../state/protocol";
import type { Table, TableRow } from "../state/table";

/** An interval of steps, or of values. */
export type Range = readonly [low: number, high: number];

export interface Series {
  /** The middle of each point's steps, ascending. */
  steps: number[];
  /** The largest finite value at each point, or NaN. A thinned bucket's spike is therefore kept. */
  values: number[];
  /** The smallest, which differs only in thinned buckets. */
  lows: number[];
  marks: number[];
  rows: TableRow[];
}

const cache = new WeakMap<Table, Map<string, Series>>();

/** The points that `name` has. Rows that hold nothing for it are left out. */
export function seriesOf(table: Table, name: string): Series {
  const known = cache.get(table) ?? new Map<string, Series>();
  cache.set(table, known);
  const series = known.get(name) ?? readColumn(table.rows, table.columns.get(name) ?? -1);
  known.set(name, series);
  return series;
}

function readColumn(rows: readonly TableRow[], column: number): Series {
  const series: Series = { steps: [], values: [], lows: [], marks: [], rows: [] };
  for (const row of rows) {
    const value = row.high[column] ?? Number.NaN;
    const mark = row.marks[column] ?? 0;
    if (Number.isNaN(value) && !mark) continue;
    series.steps.push((row.first + row.last) / 2);
    series.values.push(value);
    series.lows.push(row.low[column] ?? value);
    series.marks.push(mark);
    series.rows.push(row);
  }
  return series;
}

/** The index of the first item for which `reached` holds; it must hold for all later ones. */
export function firstWhere<T>(items: readonly T[], reached: (item: T) => boolean): number {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (reached(items[middle] as T)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** The index of the row nearest to a step, or -1 if there are none. */
export function nearestRow(rows: readonly TableRow[], step: number): number {
  const next = firstWhere(rows, (row) => row.last >= step);
  const [before, after] = [rows[next - 1], rows[next]];
  return !after || (before && step - before.last <= after.first - step) ? next - 1 : next;
}

/** The slice of points inside a range of steps, with one more on each side to draw lines to. */
export function within(steps: readonly number[], [from, to]: Range): Range {
  const start = firstWhere(steps, (step) => step >= from);
  const end = firstWhere(steps, (step) => step > to);
  return [Math.max(start - 1, 0), Math.min(end + 1, steps.length)];
}

/** The break that lies between a point and the one before it, if there is one. */
export function breakBefore(
  steps: readonly number[],
  i: number,
  breaks: readonly number[],
): number | undefined {
  return breaks.find((step) => (steps[i - 1] ?? Infinity) < step && step <= (steps[i] as number));
}

/**
 * A debiased exponential moving average. `weight` applies for each step, not for each point, so
 * that sparse and thinned stretches lag no more than the rest. NaN stays, and is left out.
 * The average starts afresh at each of the `breaks`.
 */
export function smooth(
  { steps, values }: Series,
  weight: number,
  breaks: readonly number[] = [],
): number[] {
  let [sum, total] = [0, 0];
  return values.map((value, i) => {
    if (breakBefore(steps, i, breaks) !== undefined) [sum, total] = [0, 0];
    if (Number.isNaN(value)) return value;
    const kept = weight ** (i ? (steps[i] as number) - (steps[i - 1] as number) : 1);
    sum = sum * kept + value * (1 - kept);
    total = total * kept + (1 - kept);
    return sum / total;
  });
}

/** The words for a cell's marks; none if all its values were finite. */
export function markNames(marks: number): string[] {
  const inf = marks & MARK_NEGATIVE ? "-inf" : "inf";
  return [...(marks & MARK_NAN ? ["NaN"] : []), ...(marks & MARK_INF ? [inf] : [])];
}
