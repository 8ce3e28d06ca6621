/** Data flow between the rows on screen. Tensors that are not shown pass their inputs along. */
import type { Structure, TensorNode } from "../state/trace";
import { nodesOf, type Row } from "./rows";

export interface Arrow {
  from: number;
  to: number;
  /** 0 runs straight down the spine; higher lanes skip more rows; -1 brings a weight in. */
  lane: number;
}

const LANES = 3;
/** Past this many, the inputs that a hidden tensor passes along are not all drawn. */
const MOST_PASSED = 8;

const isWeight = ({ kind }: TensorNode): boolean => kind === "parameter";

export function isWeightRow({ item }: Row): boolean {
  return item.type === "tensor" ? isWeight(item.node) : item.nodes.every(isWeight);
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

  const hidden = new Map<number, number[]>(); // the rows that feed each tensor with no row
  const lastFed = new Int32Array(rows.length).fill(-1);
  const arrows: Arrow[] = [];
  const connect = (from: number, to: number): void => {
    if (from === to || lastFed[from] === to) return;
    lastFed[from] = to;
    const span = (place[to] ?? 0) - (place[from] ?? 0);
    const skip = span < 0 ? LANES : Math.min(Math.ceil(Math.log2(span || 1) / 2), LANES);
    arrows.push({ from, to, lane: weight[from] ? -1 : skip });
  };
  for (const { index, producers } of structure.nodes) {
    const sources: number[] = [];
    for (const producer of producers) {
      const from = rowOf[producer] ?? -1;
      if (from < 0) sources.push(...(hidden.get(producer) ?? []));
      // A tied weight inside a closed row is not that row's output.
      else if (weight[from] || structure.nodes[producer]?.kind !== "parameter") sources.push(from);
    }
    const to = rowOf[index] ?? -1;
    if (to < 0) hidden.set(index, [...new Set(sources)].slice(0, MOST_PASSED));
    else for (const from of sources) connect(from, to);
  }
  return arrows;
}
