/** Which charts a run gets: the built-in ones, then the logged scalars in groups. */
import type { Run } from "../state/run";
import type { Table } from "../state/table";
import { nearestColumn } from "./focus";

export interface Line {
  label: string;
  table: Table;
  name: string;
  /** An index for `lineColor`. */
  color: number;
  dashed?: boolean;
}

export interface ChartSpec {
  key: string;
  title: string;
  /** Whose values these are, when not the whole model's, or what was left out. */
  note: string;
  lines: Line[];
  /** The axis to start with; undefined leaves it to the values. */
  log?: boolean;
  unit?: "bytes" | "seconds";
}

export interface Group {
  name: string;
  charts: ChartSpec[];
}

type Facts = Pick<ChartSpec, "title" | "log" | "unit"> & { color: number; sparse?: boolean };

/** In the order of their charts. Sparse metrics exist only on captured steps. */
export const BUILT_IN: ReadonlyMap<string, Facts> = new Map<string, Facts>([
  ["loss", { title: "Loss", color: 0 }],
  ["grad_norm", { title: "Gradient norm", color: 1, log: true }],
  ["grad_norm_unclipped", { title: "Unclipped gradient norm", color: 7, log: true }],
  ["weight_norm", { title: "Weight norm", color: 0, log: true }],
  ["update_ratio", { title: "Update ratio", color: 2, log: true, sparse: true }],
  ["activation_rms", { title: "Activation RMS", color: 4, log: true, sparse: true }],
  ["lr", { title: "Learning rate", color: 3, log: false }],
  ["loss_scale", { title: "Loss scale", color: 5, log: true }],
  ["system/step_time", { title: "Step time", color: 7, log: false, unit: "seconds" }],
  ["system/memory", { title: "Memory", color: 7, log: false, unit: "bytes" }],
  ["system/batch_size", { title: "Batch size", color: 7, log: false }],
]);

/** The chart of a built-in metric for a layer, or for the nearest module around it that has it. */
export function builtInChart(run: Run, metric: string, focus: string): ChartSpec | null {
  const facts = BUILT_IN.get(metric);
  const name = nearestColumn(run.layers.get(metric), focus);
  const tables = name ? run.layers : run.model;
  const table = tables.get(metric);
  if (!facts || !table) return null;
  const lines: Line[] = [{ label: facts.title, table, name, color: facts.color }];
  const unclipped = metric === "grad_norm" && tables.get("grad_norm_unclipped");
  if (unclipped && differ(table, unclipped, name)) {
    lines[0] = { label: "clipped", table, name, color: facts.color };
    lines.push({ label: "unclipped", table: unclipped, name, color: 7 });
  }
  const oneOfSeveral = metric === "lr" && run.layers.has(metric);
  return { ...facts, key: metric, note: name || (oneOfSeveral ? "first group" : ""), lines };
}

/** Whether clipping ever changed a column. */
function differ(after: Table, before: Table, name: string): boolean {
  const [a, b] = [after.columns.get(name) ?? -1, before.columns.get(name) ?? -1];
  const clipped = new Map(after.rows.map((row) => [row.first, row]));
  return before.rows.some((row) => {
    const other = clipped.get(row.first);
    const [x, y] = [other?.high[a] ?? Number.NaN, row.high[b] ?? Number.NaN];
    return other?.last === row.last && Math.abs(x - y) > 1e-4 * y;
  });
}

/** The built-in charts that have data, but for the system's. */
export function mainCharts(run: Run, focus: string): ChartSpec[] {
  return [...BUILT_IN.keys()]
    .filter((metric) => metric !== "grad_norm_unclipped" && !metric.includes("/"))
    .flatMap((metric) => builtInChart(run, metric, focus) ?? []);
}

/**
 * Scalars named `group/family/rest` share the chart `group/family`, with a line for each `rest`.
 * Any other scalar is a family with the one member "".
 */
export function families(run: Run): Map<string, Map<string, Table>> {
  const found = new Map<string, Map<string, Table>>();
  for (const [metric, table] of run.model) {
    if (metric === "skipped" || BUILT_IN.has(metric)) continue;
    const parts = metric.split("/");
    const key = parts.slice(0, 2).join("/");
    found.set(key, (found.get(key) ?? new Map()).set(parts.slice(2).join("/"), table));
  }
  return found;
}

/** Logged scalars by the first part of their names, then the system's charts. */
export function groupedCharts(
  run: Run,
  focus: string,
  matches: ((name: string) => boolean) | null,
): Group[] {
  const groups = new Map<string, ChartSpec[]>();
  const add = (key: string, chart: ChartSpec) => {
    const name = key.includes("/") ? key.slice(0, key.indexOf("/")) : "logged";
    groups.set(name, groups.get(name) ?? []);
    groups.get(name)?.push(chart);
  };
  for (const [key, members] of families(run)) {
    const found = [...members].filter(([rest]) => !matches || matches(`${key}/${rest}`));
    if (found.length) add(key, familyChart(key, found, members.size, focus));
  }
  for (const metric of BUILT_IN.keys()) {
    const chart = metric.includes("/") && builtInChart(run, metric, "");
    if (chart && (!matches || matches(`${metric} ${chart.title}`))) add(metric, chart);
  }
  return Array.from(groups, ([name, charts]) => ({ name, charts }));
}

const FAMILY_LINES = 6;

function familyChart(key: string, found: [string, Table][], all: number, focus: string): ChartSpec {
  const inFocus = found.filter(([rest]) => `${rest.replaceAll("/", ".")}.`.startsWith(`${focus}.`));
  const shown = (inFocus.length ? inFocus : found).slice(0, FAMILY_LINES);
  const title = key.slice(key.indexOf("/") + 1);
  return {
    key,
    title,
    note: shown.length < all ? `${shown.length} of ${all}: search or select` : "",
    lines: shown.map(([rest, table], color) => ({ label: rest || title, table, name: "", color })),
  };
}
