/** The log₂ axis: its default range, zooming and ticks. Ranges are in binary exponents. */
import type { NumberFormat } from "../state/formats";
import { DIRECTIONS, type Metric } from "../state/protocol";
import { isHarmless, type Trace } from "../state/trace";

export type Range = readonly [low: number, high: number];

const WIDEST: Range = [-1080, 1030];
const NARROWEST = 2;
/** How many more octaves the axis takes on to hold still across steps, or to show a limit. */
const SLACK = 20;

const extents = new WeakMap<Trace, Partial<Record<Metric, Range | null>>>();

/** Holds every marker, every maximum, and most of the minimums. */
function extentOf(trace: Trace, metric: Metric): Range | null {
  const known = extents.get(trace) ?? {};
  extents.set(trace, known);
  if (known[metric] !== undefined) return known[metric];
  let [low, high] = [Infinity, 0];
  const minimums: number[] = [];
  for (const direction of DIRECTIONS) {
    trace[direction].forEach((stats, index) => {
      if (!stats || isHarmless(trace, index, direction)) return;
      if (stats[metric] > 0)
        [low, high] = [Math.min(low, stats[metric]), Math.max(high, stats[metric])];
      if (metric === "numel" || !(stats.abs_max > 0)) return;
      high = Math.max(high, stats.abs_max);
      minimums.push(stats.abs_min_nonzero);
    });
  }
  const typical = new Float64Array(minimums).sort()[minimums.length >> 1] ?? Infinity;
  known[metric] = high ? [Math.log2(Math.min(low, typical)), Math.log2(high)] : null;
  return known[metric];
}

function union(a: Range, b: Range | null): Range {
  return b ? [Math.min(a[0], b[0]), Math.max(a[1], b[1])] : a;
}

function ifNear(range: Range, wider: Range): Range {
  return wider[1] - wider[0] <= range[1] - range[0] + SLACK ? wider : range;
}

/** Fits the `shown` traces, and if that costs little, the `others` and the format's limits too. */
export function fittedRange(
  shown: readonly Trace[],
  others: readonly Trace[],
  metric: Metric,
  format: NumberFormat,
): Range {
  const including = (start: Range, traces: readonly Trace[]): Range =>
    traces.map((trace) => extentOf(trace, metric)).reduce(union, start);
  let range = including([0, 0], shown);
  range = ifNear(range, including(range, others));
  if (metric !== "numel") {
    for (const limit of [format.max, format.smallestSubnormal]) {
      range = ifNear(range, union(range, [Math.log2(limit), Math.log2(limit)]));
    }
  }
  return [2 * Math.floor((range[0] - 1) / 2), 2 * Math.ceil((range[1] + 0.5) / 2)];
}

/** Scales a range about the point that lies at share `at` of it, then moves it by share `by`. */
export function zoomed([low, high]: Range, factor: number, at = 0.5, by = 0): Range {
  const span = Math.min(Math.max((high - low) * factor, NARROWEST), WIDEST[1] - WIDEST[0]);
  const start = low + (high - low) * (at + by) - span * at;
  const within = Math.min(Math.max(start, WIDEST[0]), WIDEST[1] - span);
  return [within, within + span];
}

/** Exponents at least `gap` pixels apart, in steps of a power of two. */
export function ticksOf([low, high]: Range, pixels: number, gap = 44): number[] {
  const step = 2 ** Math.max(Math.ceil(Math.log2(((high - low) * gap) / Math.max(pixels, 1))), 0);
  const first = Math.ceil(low / step);
  const count = Math.floor(high / step) - first + 1;
  return Array.from({ length: Math.max(count, 0) }, (_, i) => (first + i) * step);
}
