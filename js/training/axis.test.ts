import { expect, test } from "vitest";
import { confined, stepTicks, valueAxis } from "./axis";

const labels = (values: number[], log: boolean) =>
  valueAxis([values], log, 5).ticks.map(({ label }) => label);

test("ticks are round numbers", () => {
  expect(labels([0, 0.31], false)).toEqual(["0", "0.1", "0.2", "0.3"]);
  expect(labels([1e-5, 0.1], true)).toEqual(["1e−5", "1e−4", "0.001", "0.01", "0.1"]);
  expect(labels([1, 20], true)).toEqual(["1", "2", "5", "10", "20"]);
});

test("a log axis over a narrow range still has ticks", () => {
  expect(labels([400.1, 400.4], true)).toEqual(["400.1", "400.2", "400.3", "400.4"]);
});

test("a constant sits in the middle, with its value beside it", () => {
  const axis = valueAxis([[3e-4, 3e-4]], true, 4);
  expect([axis.position(3e-4), axis.ticks]).toEqual([0.5, [{ at: 0.5, label: "3e−4" }]]);
});

test("zero and NaN leave a log axis to the other values", () => {
  const { position } = valueAxis([[0, Number.NaN, 1, 10, 100]], true, 4);
  expect([position(0), position(Number.NaN), position(-1)]).toEqual([null, null, null]);
  expect(position(10)).toBeCloseTo(0.5);
});

test.each([
  [[5e-324, Number.MAX_VALUE], true],
  [[-Number.MAX_VALUE, Number.MAX_VALUE], false],
  [[1e-320, 2e-320], false],
  [[1, 1 + 1e-8], true],
])("%j fits on an axis (log: %s)", (values, log) => {
  const { position, ticks } = valueAxis([values], log, 4);
  expect(position(values[0])).toBeCloseTo(0.08);
  expect(position(values[1])).toBeCloseTo(0.92);
  expect(ticks.length).toBeLessThanOrEqual(4);
});

test("steps are whole", () => {
  const steps = (low: number, high: number) => stepTicks([low, high], 240).map((t) => t.label);
  expect(steps(0.5, 1.5)).toEqual(["1"]);
  expect(steps(0.5, 5.5)).toEqual(["1", "2", "3", "4", "5"]);
  expect(steps(0.5, 100_000.5)).toEqual(["20k", "40k", "60k", "80k", "100k"]);
});

test("a narrow chart still has two steps to read its scale from", () => {
  expect(stepTicks([0.5, 80.5], 130).map(({ label }) => label)).toEqual(["20", "40", "60", "80"]);
});

test("a zoom stays inside the run, and ends when it covers it", () => {
  expect(confined([-5, 5], [0, 100])).toEqual([0, 10]);
  expect(confined([50, 50], [0, 100])).toEqual([49, 51]);
  expect(confined([-5, 105], [0, 100])).toBeNull();
});
