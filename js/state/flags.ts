/** Plain facts about a tensor that deserve a mark. Judging their cause is diagnosis's job. */
import type { NumberFormat } from "./formats";
import { DIRECTIONS, type Direction } from "./protocol";
import type { Stats } from "./stats";
import { isHarmless, type TensorNode, type Trace } from "./trace";

/** Worst first. */
export const FLAGS = {
  nan: { text: "NaN", tone: "error", means: "NaN values" },
  inf: { text: "inf", tone: "error", means: "infinite values" },
  over: { text: "overflow", tone: "warning", means: "values too large for the chosen format" },
  under: { text: "underflow", tone: "warning", means: "most values too small for the format" },
  cut: { text: "no grad", tone: "warning", means: "trainable, but no gradient arrived" },
  stuck: { text: "zero grad", tone: "warning", means: "a weight whose gradient is all zero" },
  mask: { text: "mask", tone: "plain", means: "holds -inf or a huge negative value on purpose" },
  unused: { text: "unused inf", tone: "plain", means: "infinities that reach no other tensor" },
  frozen: { text: "frozen", tone: "plain", means: "requires_grad is False" },
} as const;

export type Flag = keyof typeof FLAGS;

/** What a tensor really held is its statistics times this: gradients are shown unscaled. */
export function heldScale(trace: Trace, direction: Direction): number {
  return direction === "bwd" ? trace.lossScale : 1;
}

/** The share of the non-zero finite values whose magnitude is below `limit`, a power of two. */
export function shareBelow({ expLow, expCounts }: Stats, limit: number): number {
  const bins = Math.round(Math.log2(limit)) - expLow;
  let [below, all] = [0, 0];
  expCounts.forEach((count, i) => {
    all += count;
    if (i < bins) below += count;
  });
  return all && below / all;
}

export function flagsOf(node: TensorNode, trace: Trace, format: NumberFormat): Flag[] {
  const flags = new Set<Flag>();
  for (const direction of DIRECTIONS) {
    const stats = trace[direction][node.index];
    if (!stats) continue;
    if (isHarmless(trace, node.index, direction)) {
      flags.add(trace.masks.has(node.index) ? "mask" : "unused");
      continue;
    }
    const scale = heldScale(trace, direction);
    const tiny = format.smallestSubnormal / scale;
    if (stats.nans) flags.add("nan");
    if (stats.infs) flags.add("inf");
    if (stats.abs_max * scale > format.max) flags.add("over");
    if (stats.abs_min_nonzero < tiny && shareBelow(stats, tiny) > 0.5) flags.add("under");
  }
  if (node.kind === "parameter") {
    const gradient = trace.bwd[node.index];
    if (!node.requiresGrad) flags.add("frozen");
    else if (gradient?.numel && gradient.zeros === gradient.numel) flags.add("stuck");
    else if (!gradient && trace.structure.roots.length && !trace.notes.has(node.index)) {
      flags.add("cut");
    }
  }
  return [...flags];
}

/** How many of these tensors have each flag, worst first. Only trouble shows through a module. */
export function countFlags(
  nodes: readonly TensorNode[],
  trace: Trace,
  format: NumberFormat,
): [Flag, number][] {
  const counts = new Map<Flag, number>();
  let weights = 0;
  for (const node of nodes) {
    if (node.kind === "parameter") weights++;
    for (const flag of flagsOf(node, trace, format)) counts.set(flag, (counts.get(flag) ?? 0) + 1);
  }
  if (nodes.length > 1) for (const flag of ["mask", "unused"] as const) counts.delete(flag);
  if (counts.get("frozen") !== weights) counts.delete("frozen");
  const order = Object.keys(FLAGS);
  return [...counts].sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));
}
