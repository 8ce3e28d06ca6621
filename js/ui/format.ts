/** Numbers and shapes as short text. */
import type { Shape } from "../state/protocol";

/** `digits` significant digits, with an exponent outside 0.001 to 100,000. */
export function formatNumber(value: number, digits = 3): string {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e5)) {
    return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  }
  return String(size >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits)));
}

function withUnit(value: number, base: number, units: readonly string[]): string {
  let [scaled, unit] = [value, 0];
  for (; scaled >= 999.5 && unit < units.length - 1; unit++) scaled /= base;
  return `${Number(scaled.toPrecision(3))}${units[unit]}`;
}

/** 81,912,576 is "81.9M". */
export function formatCount(count: number): string {
  return withUnit(count, 1000, ["", "K", "M", "B", "T"]);
}

export function formatBytes(bytes: number): string {
  return withUnit(bytes, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
}

/** Every digit, in groups of three. */
export function formatInteger(value: number): string {
  return value.toLocaleString("en-US");
}

/** A share of a whole, which reads as 0% or 100% only if it is. */
export function formatShare(share: number): string {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share < 1 && share > 0.999) return ">99.9%";
  return `${Number((100 * share).toFixed(1))}%`;
}

export function formatShape(shape: Shape): string {
  return shape.length ? `[${shape.join(", ")}]` : "scalar";
}

/** The exponent -8 is "2⁻⁸". */
export function formatPowerOfTwo(exponent: number): string {
  return `2${[...String(exponent)].map((c) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[Number(c)] ?? "⁻").join("")}`;
}
