/**
 * One open box as a grid for Graphviz: each child gets a column, and each wire a lane through the
 * columns that it passes. Graphviz orders every column and aligns the slots. The DOT holds only
 * numbers and no sizes, so equal blocks share one layout, and nothing in it comes from the model.
 */
import type { Level, Strand } from "./scene";
import type { Item } from "./tree";

/** A child's place, or a wire's if `item` is null. */
export interface Slot {
  index: number;
  column: number;
  item: Item | null;
}

export interface Grid {
  level: Level;
  slots: readonly Slot[];
  /** The first and last columns are the box's borders, which only wires cross. */
  columns: number;
  /** The slot that a strand takes in each column, from its start to its end. */
  routes: ReadonlyMap<Strand, readonly Slot[]>;
  dot: string;
}

/** The most slots in one box that Graphviz is asked to lay out. */
export const MOST_SLOTS = 1200;

/** Every child goes as late as it can, just before what first uses it. */
function assignColumns({ children, strands }: Level): Map<Item, number> {
  const users = new Map(children.map((child): [Item, Item[]] => [child, []]));
  for (const { from, to } of strands) if (from && to) users.get(from)?.push(to);
  const columns = new Map(children.map((child) => [child, 1]));
  const at = (item: Item) => columns.get(item) ?? 1;
  for (const [child, targets] of users) {
    for (const target of targets) columns.set(target, Math.max(at(target), at(child) + 1));
  }
  for (const [child, targets] of [...users].reverse()) {
    if (targets.length) columns.set(child, Math.min(...targets.map(at)) - 1);
  }
  return columns;
}

export function buildGrid(level: Level): Grid {
  const slots: Slot[] = [];
  const named = new Map<Item | string, Slot>();
  const slot = (name: Item | string, column: number): Slot => {
    const item = typeof name === "string" ? null : name;
    const found = named.get(name) ?? { index: slots.length, column, item };
    named.set(name, found);
    slots[found.index] = found;
    return found;
  };
  for (const [child, column] of assignColumns(level)) slot(child, column);
  const columns = Math.max(0, ...slots.map(({ column }) => column)) + 2;

  const routes = new Map<Strand, Slot[]>();
  const weights = new Map<string, number>();
  for (const strand of level.strands) {
    const [from, to] = [strand.from, strand.to].map((item) => (item ? named.get(item) : undefined));
    const route = from ? [from] : [];
    for (let column = from ? from.column + 1 : 0; column < (to?.column ?? columns); column++) {
      route.push(slot(`${strand.wire.id} ${column}`, column));
    }
    if (to) route.push(to);
    routes.set(strand, route);
    route.slice(1).forEach((head, i) => {
      const tail = route[i] as Slot;
      const link = `${tail.index}->${head.index}`;
      weights.set(link, Math.max(weights.get(link) ?? 0, pull(strand, tail, head, columns)));
    });
  }
  // Wires cross every border in the same order, so that they don't braid from box to box.
  const wires = [...new Set(level.strands.map(({ wire }) => wire))].sort(
    (a, b) => Number(a.kind === "weight") - Number(b.kind === "weight") || a.id - b.id,
  );
  const borders = [0, columns - 1]
    .map((column) => wires.flatMap(({ id }) => named.get(`${id} ${column}`)?.index ?? []))
    .filter((ports) => ports.length > 1);
  const dot = [
    'digraph{rankdir=LR;splines=none;nodesep=0.1;node[shape=box,label="",fixedsize=true,height=0.1]',
    ...slots.map(({ index, item }) => (item ? `${index}[height=0.5]` : index)),
    ...[...weights].map(([link, weight]) => `${link}[weight=${weight}]`),
    ...borders.map((ports) => `{rank=same;${ports.join("->")}[weight=1]}`),
    "}",
  ].join("\n");
  return { level, slots, columns, routes, dot };
}

/** How much a link wants to be straight: the main line and long lanes most, branches least. */
function pull({ wire }: Strand, tail: Slot, head: Slot, columns: number): number {
  const isStop = (slot: Slot) => !!slot.item || slot.column === 0 || slot.column === columns - 1;
  if (isStop(tail) && isStop(head)) return wire.kind === "weight" ? 1 : 8;
  return isStop(tail) || isStop(head) ? 2 : 12;
}

/** Each slot's distance from the top in points, read from Graphviz's "plain" output. */
export function readPlain(plain: string): number[] {
  const ys: number[] = [];
  for (const [, index, y] of plain.matchAll(/^node (\d+) \S+ (\S+)/gm)) {
    ys[Number(index)] = -Math.round(Number(y) * 36) * 2;
  }
  return ys;
}
