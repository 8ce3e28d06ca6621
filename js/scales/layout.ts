/** Where things go, in pixels. A row is a name, the flow gutter, the plot, then two numbers. */
import type { Range } from "./axis";

export const ROW_HEIGHT = 26;
export const FLOW_WIDTH = 40;
/** The plot starts with a lane for zero, which has no place on a log axis. */
export const ZERO_LANE = 16;
const END_MARGIN = 10;
const VALUES_WIDTH = 124;
/** With no room for the numbers, a comparison still stacks its two differences. */
const STACKED_WIDTH = 48;

/** The middle of bar `i` of a row's `count`. */
export function barY(i: number, count: number): number {
  return ROW_HEIGHT / 2 + 10 * (i - (count - 1) / 2);
}

export interface Layout {
  nameWidth: number;
  plotWidth: number;
  /** 0 when there is no room for the numbers. */
  valuesWidth: number;
  range: Range;
  /** The ends of the axis, from the plot's left edge. */
  left: number;
  right: number;
  /** The place of a magnitude, which may lie beyond either end. */
  x: (value: number) => number;
  /** The same, held to the axis. */
  within: (value: number) => number;
}

export function layOut(width: number, range: Range, flat: boolean, compared: boolean): Layout {
  const nameWidth = Math.round(Math.min(Math.max(width * (flat ? 0.4 : 0.29), 190), 400));
  const valuesWidth = width >= 680 ? VALUES_WIDTH : 0;
  const numbers = valuesWidth || (compared ? STACKED_WIDTH : 0);
  const plotWidth = Math.max(width - nameWidth - FLOW_WIDTH - numbers, 60);
  const [left, right] = [ZERO_LANE, plotWidth - END_MARGIN];
  const perOctave = (right - left) / (range[1] - range[0]);
  const x = (value: number): number =>
    Math.round(10 * (left + (Math.log2(value) - range[0]) * perOctave)) / 10;
  const within = (value: number): number => Math.min(Math.max(x(value), left), right);
  return { nameWidth, plotWidth, valuesWidth, range, left, right, x, within };
}
