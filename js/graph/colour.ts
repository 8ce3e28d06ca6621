/** Magnitudes to colours: a log scale, orange for gradients and blue for forward values. */
import type { Direction, Metric } from "../state/protocol";
import { isHarmless, type Trace } from "../state/trace";

export type Theme = "light" | "dark";

/** The ends are powers of ten. */
export interface ColourScale {
  low: number;
  high: number;
  stops: readonly string[];
}

// Small values fade into the background in both themes; lightness is monotonic along each ramp.
const RAMPS = {
  light: {
    bwd: ["#fffaf0", "#feebc8", "#fdc980", "#f79540", "#b84f08"],
    fwd: ["#f5faff", "#d6e9fc", "#a3cdf7", "#62a5ec", "#1559b0"],
  },
  dark: {
    bwd: ["#241c17", "#4d2c14", "#8f4712", "#ec8c2f", "#ffd9a0"],
    fwd: ["#171e29", "#17355a", "#1c5a9e", "#5aa7f5", "#c9e4ff"],
  },
};
const FEWEST_DECADES = 3;
/** The share of tensors left off each end: rounding noise would flatten all the rest. */
const OUTLIERS = 0.03;

/** A scale that covers all these traces, so that a drift between them shows as a change. */
export function colourScale(
  traces: readonly Trace[],
  direction: Direction,
  metric: Metric,
  theme: Theme,
): ColourScale {
  let [low, high] = [Infinity, -Infinity];
  for (const trace of traces) {
    const logs = Float64Array.from(trace[direction], (stats, row) =>
      isHarmless(trace, row, direction) ? Number.NaN : Math.log10(stats?.[metric] ?? 0),
    )
      .filter(Number.isFinite)
      .sort();
    const cut = Math.floor(logs.length * OUTLIERS);
    low = Math.min(low, Math.floor(logs[cut] ?? low));
    high = Math.max(high, Math.ceil(logs.at(-1 - cut) ?? high));
  }
  if (low > high) high = 0;
  return { low: Math.min(low, high - FEWEST_DECADES), high, stops: RAMPS[theme][direction] };
}

/** The colour at a share of the way along the scale, and the text colour that reads best on it. */
export function paintAt({ stops }: ColourScale, share: number): { fill: string; ink: string } {
  const at = Math.min(Math.max(share, 0), 1) * (stops.length - 1);
  const channel = (stop: number, i: number) =>
    Number.parseInt(stops[stop]?.slice(i, i + 2) ?? "", 16);
  const rgb = [1, 3, 5].map((i) => {
    const [from, to] = [channel(Math.floor(at), i), channel(Math.ceil(at), i)];
    return Math.round(from + (to - from) * (at % 1));
  });
  const [r = 0, g = 0, b = 0] = rgb.map((value) => (value / 255) ** 2.2);
  const isLight = 0.2126 * r + 0.7152 * g + 0.0722 * b > 0.26;
  return { fill: `rgb(${rgb.join(",")})`, ink: isLight ? "#1c1917" : "#fff" };
}

export function paintOf(scale: ColourScale, value: number) {
  return paintAt(scale, (Math.log10(value) - scale.low) / (scale.high - scale.low));
}
