/**
 * What there is to draw: the autograd graph, joined with the traced tensors that lie outside it
 * (frozen weights, inputs, detached values), which show where gradients stop.
 */
import { isWithin } from "../state/paths";
import type { Structure, TensorNode } from "../state/trace";
import { type Draft, draftOf, graphDrafts, nameOf, type Vertex } from "./grad-fns";

export interface Flow {
  structure: Structure;
  /** In execution order: sources come before their targets. */
  vertices: readonly Vertex[];
  /** For each tensor, the vertex that shows it or stands in for it. */
  byRow: ReadonlyMap<number, number>;
}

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

/** Adds a draft for each tensor that has no graph node. Returns every tensor's last draft. */
function addTracedTensors(structure: Structure, drafts: Draft[], bookkeeping: boolean) {
  const first = new Map<number, Draft>();
  const last = new Map<number, Draft>();
  const ofCall = new Map<string, Draft>();
  const callOf = (tensor: TensorNode) =>
    tensor.requiresGrad + tensor.id.replace(/(#\d+)\[\d+\]$/, "$1");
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
      inGraph.sources.push(...producers.filter(({ vertex }) => !vertex.nodes.length));
      continue;
    }
    // Another output of the same call, or a no-op that kept its producer's grad_fn.
    let draft =
      ofCall.get(callOf(tensor)) ?? (tensor.view && tensor.requiresGrad ? producers[0] : null);
    if (!draft) {
      draft = outsideDraft(structure, tensor, producers, bookkeeping);
      drafts.push(draft);
      ofCall.set(callOf(tensor), draft);
    }
    last.set(tensor.index, draft);
  }
  for (const { vertex, sources } of drafts) {
    const tensor = vertex.role === "output" && !sources.length && last.get(vertex.row ?? -1);
    if (tensor) sources.push(tensor);
  }
  return last;
}

/** What comes only from constants and buffers, such as a mask, counts as bookkeeping. */
function outsideDraft(structure: Structure, tensor: TensorNode, sources: Draft[], all: boolean) {
  const role = tensor.kind === "activation" ? "op" : tensor.kind;
  const cuts =
    structure.graphNodes.length > 0 &&
    tensor.producers.some((row) => structure.nodes[row]?.requiresGrad);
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
    if (!draft.vertex.nodes.length) continue;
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
