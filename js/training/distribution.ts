/** Distributions over time, from captured traces or from logged histograms, in one form. */
import { isWithin, parentOf } from "../state/paths";
import { type HistogramFrame, LOSS_MODULE } from "../state/protocol";
import type { Stats } from "../state/stats";
import type { Trace } from "../state/trace";
import type { Range } from "./series";

export interface Slice {
  step: number;
  /** One more than `counts`. Binary exponents for tensors, plain values for logged histograms. */
  edges: number[];
  counts: number[];
  zeros: number;
  nonFinite: number;
}

export const PARTS = ["weights", "gradients", "activations"] as const;
export type Part = (typeof PARTS)[number];

type Slices = Record<Part, Slice | null>;
const cache = new WeakMap<Trace, { name: string; slices: Slices }>();

/** The slices of a parameter or module in one trace. */
export function slicesOf(trace: Trace, name: string): Slices {
  const known = cache.get(trace);
  if (known?.name === name) return known.slices;
  const { nodes, byId, outputs } = trace.structure;
  const module = byId.get(name)?.kind === "parameter" ? parentOf(name) : name;
  const weights = nodes.filter(({ kind, id }) => kind === "parameter" && isWithin(id, name));
  // A module stands for what it returned. The root returns a loss, and containers nothing.
  const output = module ? nodes[outputs.get(module) ?? -1] : undefined;
  const activations = output
    ? [output]
    : nodes
        .filter((node) => node.kind === "activation" && !node.view && isWithin(node.module, module))
        .filter((node) => module !== "" || node.module !== LOSS_MODULE);
  const merged = (some: typeof weights, stats: Trace["fwd"]) =>
    merge(
      trace.step,
      some.flatMap(({ index }) => stats[index] ?? []),
    );
  const slices = {
    weights: merged(weights, trace.fwd),
    gradients: merged(weights.length ? weights : activations, trace.bwd),
    activations: merged(activations, trace.fwd),
  };
  cache.set(trace, { name, slices });
  return slices;
}

function merge(step: number, parts: Stats[]): Slice | null {
  if (!parts.length) return null;
  const binned = parts.filter(({ expCounts }) => expCounts.length);
  const low = binned.reduce((least, { expLow }) => Math.min(least, expLow), Infinity);
  const high = binned.reduce((most, s) => Math.max(most, s.expLow + s.expCounts.length), -Infinity);
  const counts = new Array<number>(binned.length ? high - low : 0).fill(0);
  for (const { expLow, expCounts } of binned) {
    expCounts.forEach((count, i) => {
      counts[expLow - low + i] = (counts[expLow - low + i] as number) + count;
    });
  }
  return {
    ...{ step, counts, edges: counts.length ? [...counts.map((_, i) => low + i), high] : [] },
    zeros: sum(parts.map(({ zeros }) => zeros)),
    nonFinite: sum(parts.map(({ nans, infs }) => nans + infs)),
  };
}

export function loggedSlice({ step, edges, counts }: HistogramFrame): Slice {
  return { step, edges: [...edges], counts: [...counts], zeros: 0, nonFinite: 0 };
}

export function sum(values: readonly number[]): number {
  return values.reduce((a, b) => a + b, 0);
}

/** The edge value below which a share of the binned counts lies; NaN if there are none. */
export function quantile({ edges, counts }: Slice, share: number): number {
  let rest = share * sum(counts);
  for (const [i, count] of counts.entries()) {
    const [low, high] = [edges[i] as number, edges[i + 1] as number];
    if (count && rest <= count) return low + (rest / count) * (high - low);
    rest -= count;
  }
  return Number.NaN;
}

/**
 * The values to show. Of exponents, the smallest 0.5% are left out, since they trail off for ever,
 * and so are stragglers far above the rest, such as an attention mask's.
 */
export function spanOf(slices: readonly Slice[], exponents: boolean): Range {
  const held = slices.filter(({ counts }) => sum(counts));
  if (!held.length) return [0, 1];
  const top = (slice: Slice) =>
    Math.min(slice.edges.at(-1) as number, exponents ? quantile(slice, 0.99) + 12 : Infinity);
  const low = Math.min(...held.map((slice) => quantile(slice, exponents ? 0.005 : 0)));
  const high = Math.max(...held.map(top));
  if (exponents) return [Math.floor(low), Math.ceil(high)];
  return high > low ? [low, high] : [low - 0.5, high + 0.5];
}
