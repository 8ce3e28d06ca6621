/**
 * What there is to draw: the autograd graph, joined with the traced tensors that lie outside it
 * (frozen weights, inputs, detached values), which show where gradients stop.
 */
import { isWithin } from "../state/paths";
import type { Structure, TensorNode } from "../state/trace";

export interface Vertex {
  role: "op" | "parameter" | "input" | "output";
  title: string;
  /** The module it is drawn in. A parameter is drawn where it is first used. */
  module: string;
  /** Indices into the trace's tensors and its graph's nodes. */
  row: number | null;
  node: number | null;
  /** The graph edge that has its shape, where the tensor's own shape could be another. */
  shapeEdge: number | null;
  /** Why no gradient can pass. "detached" marks the very op that cuts it off. */
  stop: "frozen" | "detached" | "no grad" | null;
  sources: number[];
  targets: number[];
}

export interface Flow {
  structure: Structure;
  /** In execution order: sources come before their targets. */
  vertices: readonly Vertex[];
  /** For each tensor, the vertex that shows it or stands in for it. */
  byRow: ReadonlyMap<number, number>;
}

interface Draft {
  vertex: Vertex;
  order: number;
  hidden: boolean;
  sources: Draft[];
  firstTarget?: Draft;
}

const BOOKKEEPING =
  /^(View|UnsafeView|Reshape|ReshapeAlias|T|Transpose|Permute|Squeeze|Unsqueeze|Expand|Alias|Clone|AsStrided)Backward\d+$/;
/** More inputs than this are drawn beside their uses, not together at the start. */
const LEADING_INPUTS = 8;

/** With `bookkeeping`, every node is kept, under its `grad_fn` name. */
export function buildFlow(structure: Structure, bookkeeping: boolean): Flow {
  const drafts = graphDrafts(structure, bookkeeping);
  const ofRow = addTracedTensors(structure, drafts, bookkeeping);
  const ordered = arrange(structure, drafts);

  const vertices: Vertex[] = [];
  const standIns = new Map<Draft, number[]>();
  for (const draft of ordered) {
    const sources = [...new Set(draft.sources.flatMap((source) => standIns.get(source) ?? []))];
    standIns.set(draft, draft.hidden ? sources : [vertices.length]);
    if (draft.hidden) continue;
    for (const source of sources) vertices[source]?.targets.push(vertices.length);
    vertices.push({ ...draft.vertex, sources });
  }
  const byRow = new Map<number, number>();
  for (const [row, draft] of ofRow) {
    const index = standIns.get(draft)?.[0];
    if (index !== undefined) byRow.set(row, index);
  }
  return { structure, vertices, byRow };
}

function draftOf(facts: Partial<Vertex> & Pick<Vertex, "role" | "title">, hidden: boolean): Draft {
  const blank = { module: "", row: null, node: null, shapeEdge: null, stop: null };
  const vertex = { ...blank, sources: [], targets: [], ...facts };
  return { vertex, order: vertex.row ?? -1, hidden, sources: [] };
}

function graphDrafts({ graphNodes, graphEdges, nodes }: Structure, bookkeeping: boolean): Draft[] {
  const working = new Map<number | null, number>();
  for (const { kind, label, row } of graphNodes) {
    if (kind !== "function" || BOOKKEEPING.test(label)) continue;
    working.set(row, (working.get(row) ?? 0) + 1);
  }
  const isWholeOp = (row: number | null) => !bookkeeping && row !== null && working.get(row) === 1;
  const drafts = graphNodes.map(({ kind, label, row }, node) => {
    const tensor = nodes[row ?? -1];
    const facts = { row, node, module: tensor?.module ?? "" };
    if (kind === "output") return draftOf({ ...facts, role: kind, title: label }, false);
    if (kind === "leaf") {
      const role = tensor && tensor.kind !== "parameter" ? "input" : "parameter";
      return draftOf({ ...facts, role, title: tensor ? nameOf(tensor) : label || "leaf" }, false);
    }
    const builtIn = /Backward\d+$/.test(label);
    const short = tensor && builtIn && isWholeOp(row) ? nameOf(tensor) : shorten(label);
    const hidden = !bookkeeping && BOOKKEEPING.test(label);
    return draftOf({ ...facts, role: "op", title: bookkeeping ? label : short }, hidden);
  });
  graphEdges.forEach(([source, target], edge) => {
    const from = drafts[source];
    if (!from) return;
    drafts[target]?.sources.push(from);
    if (!isWholeOp(from.vertex.row)) from.vertex.shapeEdge ??= edge;
  });
  return drafts;
}

const shorten = (label: string) => label.replace(/(.)Backward\d*$/, "$1");

function nameOf(tensor: TensorNode): string {
  if (tensor.kind === "activation") return tensor.label || tensor.op;
  return tensor.label || (tensor.id.includes(":") ? tensor.op : tensor.id);
}

/** Adds a draft for each tensor that has no graph node. Returns every tensor's last draft. */
function addTracedTensors(structure: Structure, drafts: Draft[], bookkeeping: boolean) {
  const first = new Map<number, Draft>();
  const last = new Map<number, Draft>();
  const ofCall = new Map<string, Draft>();
  const callOf = (tensor: TensorNode) => tensor.id.replace(/(#\d+)\[\d+\]$/, "$1");
  for (const draft of drafts) {
    const tensor = structure.nodes[draft.vertex.row ?? -1];
    if (!tensor || draft.vertex.role === "output") continue;
    if (first.get(tensor.index)?.hidden !== false) first.set(tensor.index, draft);
    last.set(tensor.index, draft);
    ofCall.set(callOf(tensor), draft);
  }
  for (const tensor of structure.nodes) {
    const producers = tensor.producers.flatMap((row) => last.get(row) ?? []);
    const inGraph = first.get(tensor.index);
    if (inGraph) {
      inGraph.sources.push(...producers.filter(({ vertex }) => vertex.node === null));
      continue;
    }
    // Another output of an op in the graph, or a no-op that kept its producer's grad_fn.
    const same = ofCall.get(callOf(tensor)) ?? (tensor.view ? producers[0] : undefined);
    const draft =
      same && tensor.requiresGrad ? same : outsideDraft(structure, tensor, producers, bookkeeping);
    if (draft !== same) drafts.push(draft);
    last.set(tensor.index, draft);
  }
  return last;
}

/** What comes only from constants and buffers, such as a mask, counts as bookkeeping. */
function outsideDraft(structure: Structure, tensor: TensorNode, sources: Draft[], all: boolean) {
  const role = tensor.kind === "activation" ? "op" : tensor.kind;
  const cuts = tensor.producers.some((row) => structure.nodes[row]?.requiresGrad);
  const reason = role === "parameter" ? "frozen" : cuts ? "detached" : "no grad";
  const stop = tensor.requiresGrad ? null : reason;
  const isOrigin = tensor.op === "parameter" || tensor.op === "input";
  const carriesData = !tensor.view && sources.some((source) => feedsData(source));
  const hidden = !all && !isOrigin && !carriesData && stop !== "detached";
  const facts = { title: nameOf(tensor), module: tensor.module, row: tensor.index };
  return { ...draftOf({ ...facts, role, stop }, hidden), sources };
}

function feedsData(draft: Draft): boolean {
  const seen = new Set([draft]);
  for (const { hidden, sources } of seen) {
    if (!hidden) return true;
    for (const source of sources) seen.add(source);
  }
  return false;
}

/** Sorts into execution order, and gives a place to leaves and to nodes of no known op. */
function arrange(structure: Structure, drafts: Draft[]): Draft[] {
  for (const draft of drafts) {
    if (draft.vertex.node === null) continue;
    for (const source of draft.sources) draft.order = Math.max(draft.order, source.order);
  }
  const sorted = drafts.toSorted((a, b) => a.order - b.order);
  const isLeaf = ({ vertex }: Draft) => vertex.role === "parameter" || vertex.role === "input";
  for (const draft of sorted.toReversed()) {
    const user = draft.hidden ? draft.firstTarget : draft;
    for (const source of draft.sources) source.firstTarget = user ?? source.firstTarget;
    const { vertex, firstTarget } = draft;
    if (vertex.role === "output") vertex.module = "";
    else if (firstTarget && vertex.row === null) vertex.module = firstTarget.vertex.module;
  }
  const inputs = sorted.filter(({ vertex }) => structure.nodes[vertex.row ?? -1]?.op === "input");
  const leading = inputs.length <= LEADING_INPUTS ? inputs : [];
  for (const { vertex } of leading) vertex.module = "";

  const result = new Set(leading);
  const outputs = sorted.filter(({ vertex }) => vertex.role === "output");
  const addLeaves = (draft: Draft) => {
    for (const leaf of draft.sources.filter((source) => isLeaf(source) && !result.has(source))) {
      if (leaf.firstTarget) moveInto(leaf.vertex, leaf.firstTarget.vertex.module);
      result.add(leaf);
    }
  };
  for (const draft of sorted) {
    if (draft.vertex.role === "output" || (isLeaf(draft) && draft.firstTarget)) continue;
    addLeaves(draft);
    result.add(draft);
  }
  for (const output of outputs) {
    addLeaves(output);
    result.add(output);
  }
  return [...result];
}

function moveInto(leaf: Vertex, module: string): void {
  leaf.module = module;
  if (module && leaf.title !== module && isWithin(leaf.title, module)) {
    leaf.title = leaf.title.slice(module.length + 1);
  }
}
