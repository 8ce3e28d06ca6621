/** Data flow between the rows on screen. Tensors that are not shown pass their inputs along. */
import type { Structure } from "../state/trace";
import { nodesOf, type Row } from "./rows";

export interface Arrow {
  from: number;
  to: number;
  /** 0 runs straight down the spine; higher lanes skip more rows; -1 brings a weight in. */
  lane: number;
}

export const LANES = 3;
/** Past this many, the inputs that a hidden tensor passes along are not all drawn. */
const MOST_PASSED = 8;

export function isWeightRow({ item }: Row): boolean {
  return nodesOf(item).every(({ kind }) => kind === "parameter");
}

export function arrowsBetween(rows: readonly Row[], structure: Structure): Arrow[] {
  const rowOf = new Int32Array(structure.nodes.length).fill(-1);
  const weight = rows.map(isWeightRow);
  const place = new Int32Array(rows.length); // among the rows that lie on the spine
  let places = 0;
  rows.forEach((row, i) => {
    if (row.open) return;
    for (const { index } of nodesOf(row.item)) rowOf[index] = i;
    place[i] = weight[i] ? places : places++;
  });

  const passed: number[][] = [];
  const seen = new Set<number>();
  const arrows: Arrow[] = [];
  for (const { index, kind, producers } of structure.nodes) {
    const sources = producers.flatMap((producer) => passed[producer] ?? []);
    const to = rowOf[index] ?? -1;
    // A tied weight inside a closed row is not that row's output.
    const own = kind === "parameter" && !weight[to] ? [] : [to];
    passed[index] = to < 0 ? [...new Set(sources)].slice(0, MOST_PASSED) : own;
    for (const from of to < 0 ? [] : sources) {
      const key = from * rows.length + to;
      if (from === to || seen.has(key)) continue;
      seen.add(key);
      const span = (place[to] ?? 0) - (place[from] ?? 0);
      const skip = span < 0 ? LANES : Math.min(Math.ceil(Math.log2(span || 1) / 2), LANES);
      arrows.push({ from, to, lane: weight[from] ? -1 : skip });
    }
  }
  return arrows;
}
