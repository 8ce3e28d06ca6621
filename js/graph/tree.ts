/**
 * Nests a flow's vertices in boxes. A module gets a box for each unbroken stretch of its ops, so
 * closing boxes can never make a cycle. Repeats fold, and long sequences split into ranges, so no
 * box holds more than a screenful or two.
 */
import { isWithin, lineage } from "../state/paths";
import type { Flow } from "./flow";
import { findRepeats } from "./repeats";

/** One turn of a repeat. */
export interface Member {
  title: string;
  items: readonly Item[];
}

export interface Item {
  /** The same from step to step. */
  key: string;
  /** "outside" stands for what lies beyond the module in focus. */
  kind: "vertex" | "module" | "repeat" | "range" | "outside";
  title: string;
  /** The module that it is, or is in. */
  path: string;
  /** A module that only wraps another shares its box. This is the innermost, which opens it. */
  opens: string;
  /** All that it holds, in execution order. */
  vertices: number[];
  children: Item[];
  members: readonly Member[];
  parent: Item | null;
  /** For an "outside" card, the box or vertex whose name and value it shows. */
  standsFor?: Item;
}

export interface Tree {
  flow: Flow;
  root: Item;
  /** Every box, outer ones first. */
  boxes: readonly Item[];
  /** By vertex. */
  leaves: readonly Item[];
}

const MOST_CHILDREN = 48;
const FEWEST_TURNS = 3;
/** Repeats of plain ops are clearer unfolded while they are this short. */
const FEWEST_OPS = 9;

export function newItem(
  facts: Pick<Item, "key" | "kind" | "title" | "path"> & Partial<Item>,
): Item {
  return { opens: facts.path, vertices: [], children: [], members: [], parent: null, ...facts };
}

export function isModule({ kind, path, opens }: Item, name: string | null): boolean {
  return kind === "module" && name !== null && isWithin(name, path) && isWithin(opens, name);
}

/** The boxes around an item, innermost first. */
export function boxesAround(item: Item): Item[] {
  const boxes = [];
  for (let box = item.parent; box; box = box.parent) boxes.push(box);
  return boxes;
}

export function buildTree(flow: Flow): Tree {
  const { modules, leaves, root } = nestModules(flow);
  const ids = new Map<string, number>();
  const signatures = new Map<Item, number>();
  const sign = (item: Item, text: string) => {
    if (!ids.has(text)) ids.set(text, ids.size);
    signatures.set(item, ids.get(text) ?? 0);
  };
  for (const leaf of leaves) sign(leaf, leaf.title);
  for (const box of modules.toReversed()) {
    const units = unitsOf(flow, box.children);
    const pattern = units.map((unit) => signatures.get(headOf(unit)));
    const stem = box.title.replace(/\d+/g, "");
    sign(box, JSON.stringify([flow.structure.modules.get(box.path), stem, pattern]));
    const [only, ...others] = box.children;
    const wraps = box !== root && only?.kind === "module" && !others.length;
    if (wraps) box.opens = only.opens;
    box.children = wraps ? only.children : fold(flow, box, units, pattern);
  }
  const boxes = [root];
  for (const box of boxes) {
    if (box.kind === "repeat") box.children = unroll(flow, box);
    box.children = splitLong(box);
    for (const child of box.children) {
      child.parent = box;
      if (child.kind !== "vertex") boxes.push(child);
    }
  }
  return { flow, root, boxes, leaves };
}

function nestModules({ vertices, structure }: Flow) {
  const root = newItem({ key: "", kind: "module", title: "", path: "" });
  const modules = [root];
  const calls = new Map<string, number>();
  const open = [root];
  const leaves = vertices.map(({ module, title, role, row }, index) => {
    lineage(module).forEach((path, depth) => {
      if (open[depth + 1]?.path === path) return;
      calls.set(path, (calls.get(path) ?? 0) + 1);
      const key = `${path}@${calls.get(path)}`;
      const box = newItem({
        key,
        kind: "module",
        title: moduleTitle(path, structure.modules.get(path)),
        path,
      });
      open[depth]?.children.push(box);
      open.splice(depth + 1, open.length, box);
      modules.push(box);
    });
    open.length = lineage(module).length + 1;
    const id = `${role}:${structure.nodes[row ?? -1]?.id ?? ""}`;
    calls.set(id, (calls.get(id) ?? 0) + 1);
    const key = `${id}@${calls.get(id)}`;
    const leaf = newItem({ key, kind: "vertex", title, path: module, vertices: [index] });
    open.at(-1)?.children.push(leaf);
    for (const box of open) box.vertices.push(index);
    return leaf;
  });
  return { root, modules, leaves };
}

/** A bare number says little, so it keeps its container's name (`h.3`), or gains its class. */
function moduleTitle(path: string, className = ""): string {
  if (/^\d+$/.test(path)) return `${path} ${className}`.trim();
  const names = path.split(".");
  return names.slice(/^\d+$/.test(names.at(-1) ?? "") ? -2 : -1).join(".");
}

/** An op or box, after the leaves that come just before it. */
type Unit = Item[];

const headOf = (unit: Unit) => unit.at(-1) as Item;

function isSource({ vertices }: Flow, item: Item): boolean {
  const vertex = vertices[item.vertices[0] ?? -1];
  return item.kind === "vertex" && vertex?.role !== "op" && !vertex?.sources.length;
}

function unitsOf(flow: Flow, items: readonly Item[]): Unit[] {
  const units: Unit[] = [[]];
  for (const item of items) {
    units.at(-1)?.push(item);
    if (!isSource(flow, item)) units.push([]);
  }
  return units.filter((unit) => unit.length);
}

function fold(flow: Flow, box: Item, units: Unit[], pattern: unknown[]): Item[] {
  const repeats = findRepeats(pattern, ({ start, period, count }) => {
    if (count < FEWEST_TURNS) return false;
    const turn = units.slice(start, start + period);
    return count * period >= FEWEST_OPS || turn.some((unit) => headOf(unit).kind === "module");
  });
  const result: Item[][] = [];
  let done = 0;
  for (const { start, period, count } of repeats) {
    result.push(units.slice(done, start).flat());
    done = start + period * count;
    const turns = Array.from({ length: count }, (_, turn) =>
      units.slice(start + turn * period, start + (turn + 1) * period).flat(),
    );
    const names = turns.map((items) => items.findLast((item) => item.kind === "module")?.title);
    const named = new Set(names).size === count;
    const members = turns.map((items, turn) => {
      // Drawn before the repeat: a leaf that later turns use too, and what starts the first turn.
      const end = headOf(items).vertices.at(-1) ?? 0;
      const isShared = (item: Item) => {
        const { role, targets = [] } = flow.vertices[item.vertices[0] ?? -1] ?? {};
        const starts = !turn && role === "input" && items.length !== turns[1]?.length;
        return isSource(flow, item) && (starts || (targets.at(-1) ?? 0) > end);
      };
      result.push(items.filter(isShared));
      const title = (named && names[turn]) || `#${turn + 1}`;
      return { title, items: items.filter((item) => !isShared(item)) };
    });
    result.push([repeatOf(flow, box, members)]);
  }
  return [...result, ...units.slice(done)].flat();
}

function group(kind: Item["kind"], box: Item, title: string, children: Item[]): Item {
  const key = `${kind}:${children[0]?.key}+${children.length}`;
  const vertices = children.flatMap((child) => child.vertices);
  return newItem({ key, kind, title, path: box.path, vertices, children });
}

function repeatOf(flow: Flow, box: Item, members: readonly Member[], title?: string): Item {
  const [first, second] = members;
  const names = (first?.items ?? [])
    .filter((item) => !isSource(flow, item))
    .map((item) => {
      const distinct = item.kind === "module" && !second?.items.some((o) => o.path === item.path);
      return (distinct && flow.structure.modules.get(item.path)) || item.title;
    });
  const items = members.flatMap((member) => member.items);
  return { ...group("repeat", box, title ?? names.join(", "), items), members };
}

/** A repeat opens to its turns, or to tens, hundreds or thousands of them. */
function unroll(flow: Flow, repeat: Item): Item[] {
  const { members, children } = repeat;
  if (children.length <= MOST_CHILDREN) return children;
  return chunks(members, 10).map((part) => {
    const [first, last] = [part[0] as Member, part.at(-1) as Member];
    if (part.length > 1) return repeatOf(flow, repeat, part, `${first.title} – ${last.title}`);
    return group("range", repeat, first.title, [...first.items]);
  });
}

function splitLong(box: Item): Item[] {
  if (box.children.length <= MOST_CHILDREN) return box.children;
  return chunks(box.children, 20).map((part) => {
    const [first, last] = [part[0] as Item, part.at(-1) as Item];
    return part.length > 1 ? group("range", box, `${first.title} … ${last.title}`, part) : first;
  });
}

/** At most `most` parts, whose length is a power of `most`. */
function chunks<T>(items: readonly T[], most: number): T[][] {
  let size = 1;
  while (size * most < items.length) size *= most;
  return Array.from({ length: Math.ceil(items.length / size) }, (_, i) =>
    items.slice(i * size, (i + 1) * size),
  );
}
