/** The heatmap's rows: the names in a table as a tree, cut by the drill-down or by the search. */
import { parentOf } from "../state/paths";
import type { Table } from "../state/table";

export interface Layer {
  name: string;
  label: string;
  depth: number;
  /** Undefined for a row with nothing inside it. */
  open: boolean | undefined;
  /** Its own column or, for a container that has none, those of the modules in it. */
  columns: number[];
}

/** The children of each path, in the order that the names first mention them. */
export function treeOf(names: readonly string[]): Map<string, string[]> {
  const children = new Map<string, string[]>([["", []]]);
  const add = (name: string): void => {
    if (children.has(name)) return;
    children.set(name, []);
    add(parentOf(name));
    children.get(parentOf(name))?.push(name);
  };
  names.forEach(add);
  return children;
}

export function layersOf(
  { names, columns }: Pick<Table, "names" | "columns">,
  expanded: ReadonlySet<string>,
  matches: ((name: string) => boolean) | null,
): Layer[] {
  const tree = treeOf(names);
  const columnsOf = (name: string): number[] => {
    const own = columns.get(name);
    return own === undefined ? (tree.get(name) ?? []).flatMap(columnsOf) : [own];
  };
  const layers: Layer[] = [];
  // A search lists the outermost matches under their full names, and drills down from there.
  const visit = (name: string, depth: number): void => {
    const children = tree.get(name) ?? [];
    const hidden = !name || (matches && !depth && !matches(name));
    const open = children.length ? expanded.has(name) : undefined;
    // A bare number says little, so it keeps the name of its list.
    const label = depth ? (name.match(/([^.]*\.\d+|[^.]*)$/)?.[0] ?? name) : name;
    if (!hidden) layers.push({ name, label, depth, open, columns: columnsOf(name) });
    if (hidden || open) for (const child of children) visit(child, hidden ? 0 : depth + 1);
  };
  visit("", 0);
  return layers;
}

/** The open paths after opening one more level of what is shown, or closing the deepest. */
export function stepLevel(
  layers: readonly Layer[],
  expanded: ReadonlySet<string>,
  deeper: boolean,
): Set<string> {
  const next = new Set(expanded);
  const deepest = layers.reduce(
    (most, { open, depth }) => (open ? Math.max(most, depth) : most),
    0,
  );
  for (const { name, open, depth } of layers) {
    if (deeper && open === false) next.add(name);
    if (!deeper && open && depth === deepest) next.delete(name);
  }
  return next;
}

/** The levels to open at first, for a model whose ops were never seen: about a screen of rows. */
export function firstLevels(table: Pick<Table, "names" | "columns">): Set<string> {
  for (let open = new Set<string>(); ; ) {
    const layers = layersOf(table, open, null);
    const next = stepLevel(layers, open, true);
    const tooMany = layers.length > 4 && layersOf(table, next, null).length > 24;
    if (tooMany || next.size === open.size) return open;
    open = next;
  }
}

/** The rows to label when only one in `gap` can be: the selected, then the shallowest. */
export function labelled(layers: readonly Layer[], gap: number, selected: number): number[] {
  const order = layers.map((_, i) => i);
  if (gap <= 1) return order;
  // A numbered row can be told from its neighbours' numbers, so it gives way to a named one.
  const ranks = layers.map(({ name, depth }) => depth + (/\.\d+$/.test(name) ? 0.5 : 0));
  const rank = (i: number) => (i === selected ? -1 : (ranks[i] as number));
  const taken = new Uint8Array(layers.length);
  const reach = Math.ceil(gap);
  return order
    .sort((a, b) => rank(a) - rank(b) || a - b)
    .filter((i) => !taken[i] && taken.fill(1, Math.max(i - reach + 1, 0), i + reach));
}
