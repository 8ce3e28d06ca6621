/** What the shared selection and the search box mean for metrics over time. */
import { lineage } from "../state/paths";
import type { Table } from "../state/table";
import type { Trace } from "../state/trace";

/** The parameter name or module path that a selection stands for; "" is the whole model. */
export function focusOf(selected: string | null, trace: Trace | null): string {
  if (!selected || trace?.structure.modules.has(selected)) return selected ?? "";
  const node = trace?.structure.byId.get(selected);
  if (node) return node.kind === "parameter" ? node.id : node.module;
  return selected.replace(/:[^:]*#\d+(\[\d+\])?$/, "");
}

/** `name`, or else the nearest module around it that has a column; "" if there is none. */
export function nearestColumn(table: Table | undefined, name: string): string {
  return lineage(name).findLast((path) => table?.columns.has(path)) ?? "";
}

/** A test for names that hold every word of the search; null if nothing is being searched for. */
export function matcher(search: string): ((name: string) => boolean) | null {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return words.length ? (name) => words.every((word) => name.toLowerCase().includes(word)) : null;
}
