/** Tables and runs for this folder's tests. */
import { MARK_INF, MARK_NAN } from "../state/protocol";
import { EMPTY_RUN, type Run } from "../state/run";
import type { Table } from "../state/table";
import { factsOf } from "./catalog";

/** A row for each step from 1. A cell is a value, null for a gap, or a bucket's [low, high]. */
export function tableOf(names: string[], cells: (number | null | [number, number])[][]): Table {
  const finite = (value: unknown) => (Number.isFinite(value) ? (value as number) : Number.NaN);
  const rows = cells.map((row, i) => ({
    first: i + 1,
    last: i + 1,
    low: row.map((cell) => finite(Array.isArray(cell) ? cell[0] : cell)),
    high: row.map((cell) => finite(Array.isArray(cell) ? cell[1] : cell)),
    marks: Uint8Array.from(row, (cell) =>
      Number.isNaN(cell) ? MARK_NAN : cell === Infinity ? MARK_INF : 0,
    ),
  }));
  return { names, columns: new Map(names.map((name, i) => [name, i])), rows };
}

export function scalars(...values: (number | null | [number, number])[]): Table {
  return tableOf(
    [""],
    values.map((value) => [value]),
  );
}

export function runOf(model: Record<string, Table>, layers: Record<string, Table> = {}): Run {
  const [models, layered] = [new Map(Object.entries(model)), new Map(Object.entries(layers))];
  const listed = ["loss", "grad_norm", "grad_norm_unclipped", "weight_norm", "skipped"];
  const metrics = new Map(listed.map((name) => [name, factsOf(EMPTY_RUN, name)]));
  return { ...EMPTY_RUN, metrics, model: models, layers: layered };
}
