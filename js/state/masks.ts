/**
 * Attention masks hold -inf, or a huge negative number, on purpose. So do the scores they are
 * added to. Such tensors are neither faults nor evidence of the model's scale.
 */
import { FORMATS } from "./formats";
import type { Direction } from "./protocol";
import type { TensorNode, Trace } from "./trace";

/** Ops that write a value the programmer chose. */
const FILLS = /^_*(masked_fill|where|(new_)?full(_like)?|fill|setitem|index_(put|fill))_*$/;
/** Ops that keep masked elements as they are, and cannot make new infinities from them. */
const CARRIERS = /^_*[ri]?(add|sub|baddbmm|max(imum)?|min(imum)?|clamp|log_softmax)_*$/;
const HUGE = -1e4;

const cache = new WeakMap<Trace, ReadonlySet<number>>();

/** The indices of the nodes whose forward values include a mask's. */
export function masksOf(trace: Trace): ReadonlySet<number> {
  const known = cache.get(trace);
  if (known) return known;
  const masks = new Set<number>();
  for (const node of trace.structure.nodes) if (isMask(node, trace, masks)) masks.add(node.index);
  cache.set(trace, masks);
  return masks;
}

function isMask(node: TensorNode, trace: Trace, masks: ReadonlySet<number>): boolean {
  const stats = trace.fwd[node.index];
  if (!stats || stats.nans || node.kind === "parameter") return false;
  if (!stats.infs && !(stats.min <= HUGE && stats.max < -stats.min / 8)) return false;
  if (node.producers.some((i) => !masks.has(i) && trace.fwd[i]?.infs)) return false;
  if (node.producers.some((i) => masks.has(i))) {
    return node.view || !node.requiresGrad || CARRIERS.test(node.op) || FILLS.test(node.op);
  }
  if (FILLS.test(node.op)) return true;
  // A bare mask: nothing but zeros and one extreme value.
  const bare = !(stats.max > 0) && !(stats.abs_min_nonzero < -stats.min);
  const lowest = -(FORMATS.get(node.dtype)?.max ?? Number.POSITIVE_INFINITY);
  const extreme = stats.zeros > 0 || stats.min <= lowest;
  return !node.requiresGrad && bare && extreme;
}

const absorbed = new WeakMap<Trace, ReadonlySet<number>>();

/**
 * The nodes whose infinities are harmless: made from constants alone, and passed on to nothing
 * else. T5 takes the log of a distance of 0, then discards it.
 */
function absorbedOf(trace: Trace): ReadonlySet<number> {
  const known = absorbed.get(trace);
  if (known) return known;
  const { nodes, outputs } = trace.structure;
  const constant = new Set<number>();
  for (const { index, kind, op, producers } of nodes) {
    const given = kind === "parameter" || op === "input";
    if (!given && producers.every((producer) => constant.has(producer))) constant.add(index);
  }
  const found = new Set<number>();
  const clean = (i: number): boolean => found.has(i) || !(trace.fwd[i]?.infs || trace.fwd[i]?.nans);
  for (const index of [...constant].reverse()) {
    const stats = trace.fwd[index];
    if (!stats?.infs || stats.nans || outputs.get("") === index) continue;
    if (nodes[index]?.consumers.every(clean)) found.add(index);
  }
  absorbed.set(trace, found);
  return found;
}

/** Whether a tensor's infinities, if it has any, are there by design. */
export function isHarmless(trace: Trace, index: number, direction: Direction): boolean {
  return direction === "fwd" && (masksOf(trace).has(index) || absorbedOf(trace).has(index));
}
