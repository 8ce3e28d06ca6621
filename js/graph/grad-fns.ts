/**
 * The autograd graph's nodes, as drafts of vertices. One op often makes several nodes, of which
 * only the last that does real work has the op's values. By default that one stands for them all.
 */
import type { Structure, TensorNode } from "../state/trace";

export interface Vertex {
  role: "op" | "parameter" | "input" | "output";
  title: string;
  /** The module it is drawn in. A parameter is drawn where it is first used. */
  module: string;
  /** The tensor that it is, or whose op made it. */
  row: number | null;
  /** The graph nodes that it stands for. None if it lies outside the graph. */
  nodes: readonly number[];
  /** A step inside its op, so the tensor's values and shape are not its own. */
  inner: boolean;
  /** The graph edge that has its shape, where the tensor's shape could be another. */
  shapeEdge: number | null;
  /** Why no gradient can pass. "detached" marks the very op that cuts it off. */
  stop: "frozen" | "detached" | "no grad" | null;
  sources: number[];
  targets: number[];
}

export interface Draft {
  vertex: Vertex;
  order: number;
  hidden: boolean;
  sources: Draft[];
  firstTarget?: Draft;
}

const BOOKKEEPING =
  /^(View|UnsafeView|Reshape|ReshapeAlias|T|Transpose|Permute|Squeeze|Unsqueeze|Expand|Alias|Clone|AsStrided)Backward\d+$/;

export function draftOf(
  facts: Partial<Vertex> & Pick<Vertex, "role" | "title">,
  hidden: boolean,
): Draft {
  const blank = { module: "", row: null, nodes: [], inner: false, shapeEdge: null, stop: null };
  const vertex = { ...blank, sources: [], targets: [], ...facts };
  return { vertex, order: vertex.row ?? -1, hidden, sources: [] };
}

export function nameOf(tensor: TensorNode): string {
  return tensor.label || (tensor.id.includes(":") ? tensor.op : tensor.id);
}

export function graphDrafts(structure: Structure, bookkeeping: boolean): Draft[] {
  const { graphNodes, graphEdges } = structure;
  const mainOf = new Map<number | null, number>();
  graphNodes.forEach(({ kind, label, row }, node) => {
    if (kind === "function" && row !== null && !BOOKKEEPING.test(label)) mainOf.set(row, node);
  });
  const leavesItsOp = new Set(
    graphEdges.filter(([a, b]) => graphNodes[a]?.row !== graphNodes[b]?.row).map(([a]) => a),
  );
  const merged = new Map<number | null, number[]>();
  const drafts = graphNodes.map(({ kind, label, row }, node) => {
    const tensor = structure.nodes[row ?? -1];
    const facts = { row, nodes: [node], module: tensor?.module ?? "" };
    if (kind === "output") return draftOf({ ...facts, role: kind, title: label }, false);
    if (kind === "leaf") {
      const role = tensor && tensor.kind !== "parameter" ? "input" : "parameter";
      return draftOf({ ...facts, role, title: tensor ? nameOf(tensor) : label || "leaf" }, false);
    }
    const inner = node < (mainOf.get(row) ?? 0);
    if (bookkeeping) return draftOf({ ...facts, role: "op", title: label, inner }, false);

    const isCustom = !/Backward\d+$/.test(label);
    const isMain = node === mainOf.get(row);
    const isNamed = tensor?.kind === "activation" && !!tensor.label;
    const hidden =
      (BOOKKEEPING.test(label) && !isNamed) || (inner && !isCustom && !leavesItsOp.has(node));
    if (inner && hidden)
      merged
        .set(row, merged.get(row) ?? [])
        .get(row)
        ?.push(node);
    if (isMain) facts.nodes = [...(merged.get(row) ?? []), node];
    const short = label.replace(/(.)Backward\d*$/, "$1");
    const title = tensor && (isNamed || (isMain && !isCustom)) ? nameOf(tensor) : short;
    return draftOf({ ...facts, role: "op", title, inner }, hidden);
  });
  graphEdges.forEach(([source, target], edge) => {
    const from = drafts[source];
    if (!from) return;
    drafts[target]?.sources.push(from);
    if (bookkeeping || mainOf.get(from.vertex.row) !== source) from.vertex.shapeEdge ??= edge;
  });
  return drafts;
}
