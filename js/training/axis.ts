/**
 * Axes as plain arithmetic. Charts draw positions from 0 to 1 that come from here, so no value,
 * however extreme, reaches the plotting library's own range and tick code.
 */
import type { Range } from "./series";

export interface Tick {
  at: number;
  label: string;
}

export interface Axis {
  /** From 0 at the bottom to 1 at the top; null for a value that the axis can't show. */
  position(value: number): number | null;
  ticks: Tick[];
}

const PADDING = 0.08;

/** An axis that covers all the values it can show, with at most about `count` ticks. */
export function valueAxis(all: readonly (readonly number[])[], log: boolean, count: number): Axis {
  // Quartering keeps differences finite at the ends of float64.
  const scaled = log ? Math.log10 : (value: number) => value / 4;
  let [min, max] = [Infinity, -Infinity];
  for (const values of all) {
    for (const value of values) {
      if (log && value <= 0) continue;
      if (value < min) min = value;
      if (value > max) max = value;
    }
  }
  if (min > max) return { position: () => null, ticks: [] };
  const flat = max - min <= Math.abs(max) * 1e-9;
  const [low, span] = [scaled(min), scaled(max) - scaled(min)];
  const position = (value: number): number | null => {
    const at = scaled(value);
    if (!Number.isFinite(at)) return null;
    return flat ? 0.5 : PADDING + ((at - low) / span) * (1 - 2 * PADDING);
  };
  const spare = (max / 4 - min / 4) * PADDING * 4;
  const values = flat
    ? [Number(max.toPrecision(Math.abs(max) >= 1e3 && Math.abs(max) < 1e5 ? 5 : 3))]
    : log && max / min > 8
      ? logTicks([min / 10 ** (span * PADDING), max * 10 ** (span * PADDING)], count)
      : linearTicks([min - spare, max + spare], count);
  const ticks = values.map((value) => ({ at: position(value) ?? -1, label: tickLabel(value) }));
  return { position, ticks: ticks.filter(({ at }) => at >= 0 && at <= 1) };
}

/** Multiples of a round number, at most `count` of them. */
export function linearTicks([low, high]: Range, count: number, smallest = 0): number[] {
  const rough = Math.max(high / count - low / count, smallest);
  if (!(rough > 1e-300 && rough < 1e306)) return [];
  const unit = 10 ** Math.floor(Math.log10(rough));
  for (const step of [1, 2, 5, 10].map((factor) => factor * unit)) {
    const first = Math.ceil(low / step);
    const length = Math.floor(high / step) - first + 1;
    if (length <= count || step === 10 * unit) {
      return Array.from({ length }, (_, i) => Number(((first + i) * step).toPrecision(14)));
    }
  }
  return [];
}

function logTicks([low, high]: Range, count: number): number[] {
  const decades: Range = [Math.max(Math.log10(low), -323), Math.min(Math.log10(high), 308)];
  const whole = linearTicks(decades, count, 1);
  if (decades[1] - decades[0] > 2.2) return whole.map((power) => Number(`1e${power}`));
  const around = [0, 1, 2, 3].map((i) => Math.floor(decades[0]) + i);
  const choices = [[1, 2, 5], [1, 3], [1]].map((digits) =>
    around
      .flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`)))
      .filter((value) => value >= low && value <= high),
  );
  return choices.find((ticks) => ticks.length <= count) ?? [];
}

/** The shortest exact text for a round number. */
export function tickLabel(value: number): string {
  const size = Math.abs(value);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  return (plain ? String(value) : value.toExponential().replace("+", "")).replaceAll("-", "−");
}

/** Whole steps inside a range, spaced for a plot of this many pixels. */
export function stepTicks(range: Range, width: number): Tick[] {
  const roomy = linearTicks(range, Math.max(Math.floor(width / 44), 2), 1);
  // One label gives no scale.
  const steps = roomy.length > 1 ? roomy : linearTicks(range, 4, 1);
  const thousands = steps.length > 1 && steps.every((step) => step % 1000 === 0);
  return steps.map((step) => ({
    at: share(range, step),
    label: thousands && step ? `${step / 1000}k` : String(step),
  }));
}

/** How far along a range a value lies, from 0 to 1. */
export function share([low, high]: Range, value: number): number {
  return (value - low) / (high - low);
}

/** A range moved, and if need be shrunk, to lie inside `limits`; null if it covers them. */
export function confined([low, high]: Range, limits: Range): Range | null {
  const span = Math.max(high - low, 2);
  if (span >= limits[1] - limits[0]) return null;
  const start = Math.min(Math.max((low + high - span) / 2, limits[0]), limits[1] - span);
  return [start, start + span];
}
