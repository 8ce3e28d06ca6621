/** What the selection and the search mean for each card, frame and strand of a picture. */
import { matcher } from "../training/focus";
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

/** The vertices whose tensor id, title or module class holds every word of the search. */
export function searchVertices({ vertices, structure }: Flow, search: string): number[] | null {
  const matches = matcher(search);
  if (!matches) return null;
  return vertices.flatMap(({ row, title, module, role }, index) => {
    const text = [structure.nodes[row ?? -1]?.id, title, structure.modules.get(module)].join(" ");
    return role !== "output" && matches(text) ? index : [];
  });
}

export function marksOf(
  { rects, plan }: Picture,
  selection: Selection | null,
  found: readonly number[] | null,
): Marks {
  const cardsOf = (vertices: readonly number[]) => vertices.map((v) => plan.scene.cards.get(v));
  const matching = new Set(cardsOf(found ?? []));
  const matches = (item: Item) => matching.has(item);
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
