/** What a selected name stands for in one structure. */
import { isWithin } from "../state/paths";
import type { Structure, TensorNode } from "../state/trace";
import { type Branch, outputOf, rootOf } from "../state/tree";

export interface Subject {
  isModule: boolean;
  /** The tensor itself, or all those in the module. */
  nodes: TensorNode[];
  /** The tensor whose statistics are shown: a module's is its output. */
  shown: TensorNode | null;
  /** The module's tied weights that are listed under another module. */
  tied: TensorNode[];
  /** The tensors outside `nodes` that they read, and that read them. */
  producers: TensorNode[];
  consumers: TensorNode[];
}

/** `only` narrows a module to the tensors of one of its calls. */
export function subjectNamed(name: string, structure: Structure, only?: Branch): Subject | null {
  const tensor = structure.byId.get(structure.aliases.get(name) ?? name);
  const nodes = tensor
    ? [tensor]
    : (only?.nodes ?? structure.nodes.filter(({ module }) => isWithin(module, name)));
  const tiedIds = [...structure.aliases].filter(
    ([alias, id]) => !tensor && isWithin(alias, name) && !isWithin(id, name),
  );
  const tied = [...new Set(tiedIds.flatMap(([, id]) => structure.byId.get(id) ?? []))];
  if (!nodes.length && !tied.length) return null;
  const inside = new Set([...nodes, ...tied].map(({ index }) => index));
  const outside = (side: "producers" | "consumers"): TensorNode[] =>
    [...new Set(nodes.flatMap((node) => node[side]))]
      .filter((index) => !inside.has(index))
      .flatMap((index) => structure.nodes[index] ?? []);
  return {
    ...{ isModule: !tensor, nodes, tied },
    shown: tensor ?? outputOf(only ?? { ...rootOf(nodes), path: name }, structure),
    producers: outside("producers"),
    consumers: outside("consumers"),
  };
}

/** Whether ops of other modules ran between two of this module's. */
export function ranInParts({ nodes }: Subject, structure: Structure): boolean {
  const isOp = ({ kind, view }: TensorNode): boolean => kind === "activation" && !view;
  const own = nodes.filter(isOp);
  const span = structure.nodes.slice(own[0]?.index ?? 0, (own.at(-1)?.index ?? -1) + 1);
  return span.filter(isOp).length > own.length;
}
