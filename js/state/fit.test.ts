import { expect, test } from "vitest";
import { fitOf, lossScales } from "./fit";
import { formatNamed } from "./samples";
import { readStats, type Stats } from "./stats";

const half = formatNamed("float16");

/** Of positive values, in rising order. */
function stats(...values: number[]): Stats {
  const exponents = values.map((value) => Math.floor(Math.log2(value)));
  const [least = 0, most = 0, low = 0] = [values[0], values.at(-1), exponents[0]];
  const length = Math.max(...exponents) - low + 1;
  const bins = Float64Array.from(
    { length },
    (_, i) => exponents.filter((e) => e === low + i).length,
  );
  return readStats(Float64Array.of(values.length, 0, 0, 0, 0, 0, 0, least, most, least, low), bins);
}

test("shares are exact when no value shares a bin with a limit", () => {
  const quarter = [0.25, 0.25, 0.25];
  const expected = { flush: quarter, subnormal: quarter, overflow: quarter };
  expect(fitOf(stats(1e-9, 1e-6, 1, 1e6), half)).toEqual(expected);
});

test("a limit inside a bin gives bounds", () => {
  const [, low, high] = fitOf(stats(1, 300, 400, 500), formatNamed("float8_e4m3fn")).overflow;
  expect([low, high]).toEqual([0.25, 0.75]);
});

test("a loss scale moves the values", () => {
  const { flush, overflow } = fitOf(stats(1e-9, 4), half, 2 ** 16);
  expect([flush[2], overflow[1]]).toEqual([0, 0.5]);
});

test("the loss scales lift the smallest values into range and keep the largest in it", () => {
  expect(lossScales([stats(2 ** -30), stats(3)], half)).toEqual([6, 14]);
  expect(lossScales([], half)).toBeNull();
});
