/**
 * How a tensor would fit a number format. This repeats `scalewidget/data/formats.py`, since a format
 * can be chosen while the kernel is busy. `tests/views/test_agreement.py` holds the two together.
 */
import type { NumberFormat } from "./formats";
import { LOSS_MODULE } from "./protocol";
import type { Stats } from "./stats";
import type { Trace } from "./trace";

/** A loss scale fits if nothing overflows, and at most this share of non-zero values is flushed. */
export const TOLERATED_FLUSH = 0.01;

/** A cast always gives a share between `low` and `high`. */
export type Share = readonly [estimate: number, low: number, high: number];
export type Fit = Record<"flush" | "subnormal" | "overflow", Share>;

const sum = (counts: Float64Array): number => counts.reduce((a, b) => a + b, 0);

/** Counts the non-zero magnitudes that are below the limit once they are scaled. */
function below(stats: Stats, scale: number, limit: number): Share {
  const counts = stats.expCounts;
  const [least, most, all] = [stats.abs_min_nonzero * scale, stats.abs_max * scale, sum(counts)];
  if (!counts.length || least > limit) return [0, 0, 0];
  const exponent = Math.floor(Math.log2(limit));
  const at = Math.max(exponent - stats.expLow - Math.round(Math.log2(scale)), 0);
  if (most < limit || at >= counts.length) return [all, all, all];
  const [under, within] = [sum(counts.subarray(0, at)), counts[at] ?? 0];
  const [start, end] = [Math.max(2 ** exponent, least), Math.min(2 ** (exponent + 1), most)];
  const low = Math.max(under, Number(least < limit));
  const high = Math.min(under + within, all - Number(most > limit));
  const part = end > start ? (limit - start) / (end - start) : 1;
  return [Math.min(Math.max(under + within * part, low), high), low, high];
}

export function fitOf(stats: Stats, format: NumberFormat, scale = 1): Fit {
  const { max, smallestNormal, smallestSubnormal } = format;
  const lastStep = 2 ** Math.floor(Math.log2(max)) * (smallestSubnormal / smallestNormal);
  const all = sum(stats.expCounts);
  const flushed = below(stats, scale, smallestSubnormal / 2);
  const between = (from: Share, to: Share): Share => {
    const share = (count: number): number => Math.max(count, 0) / (stats.numel || 1);
    return [share(to[0] - from[0]), share(to[1] - from[2]), share(to[2] - from[1])];
  };
  return {
    flush: between([0, 0, 0], flushed),
    subnormal: between(flushed, below(stats, scale, smallestNormal - smallestSubnormal / 2)),
    overflow: between(below(stats, scale, max + lastStep / 2), [all, all, all]),
  };
}

/** The exponents of the least and greatest scale that fit. The least may be above the greatest. */
export function lossScales(
  gradients: readonly Stats[],
  format: NumberFormat,
): [least: number, greatest: number] | null {
  const bins = new Map<number, number>();
  let [all, largest] = [0, 0];
  for (const { expLow, expCounts, abs_max } of gradients) {
    if (expCounts.length) largest = Math.max(largest, abs_max);
    expCounts.forEach((count, i) => {
      bins.set(expLow + i, (bins.get(expLow + i) ?? 0) + count);
      all += count;
    });
  }
  let seen = 0;
  for (const [exponent, count] of [...bins].sort((a, b) => a[0] - b[0])) {
    seen += count;
    if (seen > TOLERATED_FLUSH * all) {
      const greatest = Math.floor(Math.log2(format.max) - Math.log2(largest));
      return [Math.round(Math.log2(format.smallestSubnormal)) - exponent, greatest];
    }
  }
  return null;
}

/** Those that a loss scale must fit. Mixed precision keeps the loss itself in float32. */
export function scaledGradients({ structure, bwd, shapes }: Trace): Stats[] {
  return structure.nodes.flatMap(({ index, view, module }) =>
    view || module === LOSS_MODULE || !shapes[index]?.length ? [] : (bwd[index] ?? []),
  );
}
