/** What a selected name stands for in one structure. */
import { isWithin } from "../state/paths";
import type { Structure, TensorNode } from "../state/trace";
import { outputOf, rootOf } from "../state/tree";

export interface Subject {
  isModule: boolean;
  /** The tensor itself, or all those in the module. */
  nodes: TensorNode[];
  /** The tensor whose statistics are shown: a module's is its output. */
  shown: TensorNode | null;
  /** The tensors outside `nodes` that they read, and that read them. */
  producers: TensorNode[];
  consumers: TensorNode[];
}

export function subjectNamed(name: string, structure: Structure): Subject | null {
  const tensor = structure.byId.get(name);
  const nodes = tensor ? [tensor] : structure.nodes.filter(({ module }) => isWithin(module, name));
  if (!nodes.length) return null;
  const inside = new Set(nodes.map(({ index }) => index));
  const outside = (side: "producers" | "consumers"): TensorNode[] =>
    [...new Set(nodes.flatMap((node) => node[side]))]
      .filter((index) => !inside.has(index))
      .flatMap((index) => structure.nodes[index] ?? []);
  return {
    isModule: !tensor,
    nodes,
    shown: tensor ?? outputOf({ ...rootOf(nodes), path: name }, structure),
    producers: outside("producers"),
    consumers: outside("consumers"),
  };
}
