/**
 * What is on screen for one expansion: the cards (vertices and closed boxes), the open boxes,
 * and the wires between cards, cut into one strand for each open box that they run through.
 */
import type { Vertex } from "./grad-fns";
import { boxesAround, type Item, newItem, type Tree } from "./tree";

/**
 * What leaves one card. A weight that is used further on travels apart from the card's result.
 * Results that one card gathers from many, as `stack` does, join the wire of the first of them.
 */
export interface Wire {
  id: number;
  source: Item;
  kind: "gradient" | "weight" | "stopped";
  /** The last vertex that feeds it, whose shape it carries. */
  vertex: number;
}

/** A wire's way through one box, between two children. Null is the box's own border. */
export interface Strand {
  wire: Wire;
  from: Item | null;
  to: Item | null;
  edges: [source: number, target: number][];
}

/** An open box. */
export interface Level {
  box: Item;
  depth: number;
  children: readonly Item[];
  strands: Strand[];
}

export interface Scene {
  tree: Tree;
  focus: Item | null;
  /** Outer boxes first. The first is the whole picture, and has no frame. */
  levels: readonly Level[];
  /** By vertex, the card that shows it. Out of focus there may be none. */
  cards: ReadonlyMap<number, Item>;
  /** Boxes that were asked to open, but would not fit the budget. */
  refused: readonly Item[];
}

/** The most items on screen at once. */
export const MOST_ITEMS = 1500;
const MOST_SEPARATE_INPUTS = 4;

export function buildScene(tree: Tree, isOpen: (box: Item) => boolean, focus: Item | null): Scene {
  const top: Level = {
    box: tree.root,
    depth: 0,
    children: focus ? [focus] : tree.root.children,
    strands: [],
  };
  const levels = [top];
  const holders = new Map<Item, Level>();
  const cards = new Map<number, Item>();
  const refused: Item[] = [];
  let count = top.children.length;
  for (const level of levels) {
    for (const box of level.children) {
      holders.set(box, level);
      const wanted = box.kind !== "vertex" && (box === focus || isOpen(box));
      if (wanted && count + box.children.length <= MOST_ITEMS) {
        count += box.children.length;
        levels.push({ box, depth: level.depth + 1, children: box.children, strands: [] });
        continue;
      }
      if (wanted) refused.push(box);
      for (const vertex of box.vertices) cards.set(vertex, box);
    }
  }
  const inside = new Set(cards.keys());
  if (focus) {
    const { before, after } = addOutside(tree, focus, cards);
    top.children = [...before, focus, ...after];
    for (const item of top.children) holders.set(item, top);
  }
  addStrands(tree.flow.vertices, cards, holders, inside);
  return { tree, focus, levels, cards, refused };
}

/** Adds a card for each neighbour of the box in focus, as coarse as still tells them apart. */
function addOutside({ flow, leaves }: Tree, focus: Item, cards: Map<number, Item>) {
  const around = new Set(boxesAround(focus));
  const neighbours = (side: "sources" | "targets") => {
    const found = new Map<Item, number[]>();
    const vertices = new Set(focus.vertices.flatMap((v) => flow.vertices[v]?.[side] ?? []));
    for (const vertex of [...vertices].sort((a, b) => a - b)) {
      const leaf = leaves[vertex];
      if (!leaf || cards.has(vertex)) continue;
      const box = boxesAround(leaf).findLast((one) => !around.has(one)) ?? leaf;
      if (!found.get(box)?.push(vertex)) found.set(box, [vertex]);
    }
    return Array.from(found, ([box, touched]) => {
      const standsFor = withinFolds(box, touched);
      const { key, title, path } = standsFor;
      const card = newItem({ key, kind: "outside", title, path, vertices: touched, standsFor });
      for (const vertex of touched) cards.set(vertex, card);
      return card;
    });
  };
  return { before: neighbours("sources"), after: neighbours("targets") };
}

/** A stack of blocks of which only one holds these vertices gives way to that block. */
function withinFolds(box: Item, vertices: readonly number[]): Item {
  const child =
    box.kind === "module"
      ? undefined
      : box.children.find((one) => one.vertices.includes(vertices[0] ?? -1));
  return child?.vertices.includes(vertices.at(-1) ?? -1) ? withinFolds(child, vertices) : box;
}

/** The vertices that read the results of many cards. */
function findGatherers(vertices: readonly Vertex[], cards: ReadonlyMap<number, Item>): Set<number> {
  const gatherers = new Set<number>();
  vertices.forEach(({ sources }, vertex) => {
    if (sources.length <= MOST_SEPARATE_INPUTS) return;
    const results = sources.filter((source) => vertices[source]?.role !== "parameter");
    if (new Set(results.map((source) => cards.get(source))).size > MOST_SEPARATE_INPUTS)
      gatherers.add(vertex);
  });
  return gatherers;
}

function addStrands(
  vertices: readonly Vertex[],
  cards: ReadonlyMap<number, Item>,
  holders: ReadonlyMap<Item, Level>,
  inside: ReadonlySet<number>,
): void {
  const wires = new Map<string, Wire>();
  const strands = new Map<string, Strand>();
  const outwards = (card: Item) => {
    const chain = [card];
    for (let at = holders.get(card); at?.depth; at = holders.get(at.box)) chain.push(at.box);
    return chain;
  };
  const gatherers = findGatherers(vertices, cards);
  vertices.forEach(({ targets, stop, role }, vertex) => {
    const source = cards.get(vertex);
    for (const target of targets) {
      const sink = cards.get(target);
      if (!source || !sink || source === sink) continue;
      if (!inside.has(vertex) && !inside.has(target)) continue;
      const kind = stop ? "stopped" : role === "parameter" ? "weight" : "gradient";
      const gathered = kind !== "weight" && gatherers.has(target);
      const name = gathered ? `${kind} into ${sink.key}` : `${kind} from ${source.key}`;
      const wire = wires.get(name) ?? { id: wires.size, source, kind, vertex };
      wires.set(name, wire);
      if (wire.source === source) wire.vertex = vertex;
      const add = (from: Item | null, to: Item | null) => {
        const level = holders.get((from ?? to) as Item) as Level;
        const key = `${wire.id} from ${from?.key} to ${to?.key}`;
        let strand = strands.get(key);
        if (!strand) {
          strand = { wire, from, to, edges: [] };
          strands.set(key, strand);
          level.strands.push(strand);
        }
        strand.edges.push([vertex, target]);
      };
      const [up, down] = [outwards(source), outwards(sink)];
      while (up.at(-1) === down.at(-1)) for (const chain of [up, down]) chain.pop();
      add(up.pop() ?? null, down.pop() ?? null);
      for (const item of up) add(item, null);
      for (const item of down) add(null, item);
    }
  });
}
