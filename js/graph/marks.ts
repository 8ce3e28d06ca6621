/** What the selection and the search mean for each card, frame and strand of a picture. */
import { matching } from "../scales/rows";
import type { TensorNode } from "../state/trace";
import type { Flow } from "./flow";
import type { Picture } from "./place";
import type { Strand } from "./scene";
import { type Item, isModule } from "./tree";

export interface Selection {
  name: string | null;
  seeds: readonly number[];
  before: ReadonlySet<number>;
  after: ReadonlySet<number>;
}

/** "before" feeds the selection and "after" is fed by it. */
export type Relation = "selected" | "before" | "after" | "unrelated" | undefined;

export interface Marks {
  item(item: Item): Relation;
  strand(strand: Strand): Relation;
  matches(item: Item): boolean;
}

/** The tensors that the search finds, as in the Scales view, if they have a place in the flow. */
export function searchFlow({ structure, byRow }: Flow, search: string): TensorNode[] | null {
  const drawn = structure.nodes.filter(({ index }) => byRow.has(index));
  return search.trim() ? matching(drawn, structure, search.trim()) : null;
}

export function marksOf(
  { rects, plan }: Picture,
  selection: Selection | null,
  found: readonly TensorNode[] | null,
): Marks {
  const cardsOf = (vertices: readonly number[]) => vertices.map((v) => plan.scene.cards.get(v));
  const { byRow } = plan.scene.tree.flow;
  const hits = new Set(cardsOf(found?.flatMap(({ index }) => byRow.get(index) ?? []) ?? []));
  const matches = (item: Item) => hits.has(item);
  if (!selection) return { item: () => undefined, strand: () => undefined, matches };

  const { name, seeds, before, after } = selection;
  const calls = [...rects.keys()].filter((item) => isModule(item, name));
  const selected = new Set(calls.length ? calls : cardsOf(seeds));
  return {
    matches,
    item(item) {
      if (selected.has(item)) return "selected";
      if (item.vertices.some((vertex) => before.has(vertex))) return "before";
      return item.vertices.some((vertex) => after.has(vertex)) ? "after" : "unrelated";
    },
    strand({ edges }) {
      const feeds = edges.some(([, target]) => before.has(target));
      const fed = edges.some(([source]) => after.has(source));
      if (feeds && fed) return undefined;
      return feeds ? "before" : fed ? "after" : "unrelated";
    },
  };
}
