import { expect, test } from "vitest";
import { formatBytes, formatCount, formatNumber, formatPowerOfTwo, formatShare } from "./format";

test("numbers keep their significant digits at every size", () => {
  const values = [0, 100, 0.012345, 65504, -1e-7, 1.204e-10, 3.4e38, -Infinity, NaN];
  const texts = ["0", "100", "0.0123", "65504", "-1e-7", "1.2e-10", "3.4e38", "-inf", "NaN"];
  expect(values.map((value) => formatNumber(value))).toEqual(texts);
});

test("counts and bytes move to the next unit before they round up to it", () => {
  expect([999, 999_900, 81_912_576].map(formatCount)).toEqual(["999", "1M", "81.9M"]);
  expect([12, 1536, 3 * 2 ** 30].map(formatBytes)).toEqual(["12 B", "1.5 KiB", "3 GiB"]);
});

test("a share is never rounded to none or all", () => {
  expect([0, 1e-6, 0.25, 0.9999, 1].map(formatShare)).toEqual([
    "0%",
    "<0.1%",
    "25%",
    ">99.9%",
    "100%",
  ]);
});

test("powers of two", () => {
  expect([-24, 0, 108].map(formatPowerOfTwo)).toEqual(["2⁻²⁴", "2⁰", "2¹⁰⁸"]);
});
