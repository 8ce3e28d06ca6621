import { expect, test } from "vitest";
import { pictureOf, prefersLog } from "./picture";
import { cellText } from "./readout";
import { scalars } from "./samples";
import { nearestRow, smooth } from "./series";

const chart = (table, more = {}) => ({
  ...{ key: "loss", title: "Loss", note: "", lines: [{ label: "", table, name: "", color: 0 }] },
  ...more,
});
const settings = { range: [0.5, 9.5], log: true, smoothing: 0, tickCount: 4 };

test("NaN, inf and zero are flagged, and the rest is drawn", () => {
  const { strokes, flags } = pictureOf(chart(scalars(1, NaN, Infinity, 0, null, 100)), settings);
  expect(strokes[0].steps).toEqual([1, 2, 3, 4, 6]);
  expect(strokes[0].main).toEqual([0.08, null, null, null, expect.closeTo(0.92)]);
  expect(flags).toEqual({ nan: [2], inf: [3], zero: [4], skipped: [] });
});

test("a linear axis draws zero", () => {
  const { strokes, flags } = pictureOf(chart(scalars(0, 1)), { ...settings, log: false });
  expect([strokes[0].main[0], flags.zero]).toEqual([0.08, []]);
});

test("the overflow that made a scaler skip a step is no error", () => {
  const spec = chart(scalars(1, Infinity, Infinity), { key: "grad_norm" });
  const { flags } = pictureOf(spec, { ...settings, skipped: scalars(0, 1, 0) });
  expect([flags.skipped, flags.inf]).toEqual([[2], [3]]);
});

test("a thinned bucket's line runs through its spike, over a band", () => {
  const table = scalars(1, [1, 100], 1);
  const [stroke] = pictureOf(chart(table), settings).strokes;
  expect([stroke.main[1], stroke.low[1]]).toEqual([expect.closeTo(0.92), 0.08]);
  expect(cellText(table.rows[1], 0)).toBe("1 – 100");
});

test("zooming rescales to what is in sight", () => {
  const zoomed = { ...settings, range: [1.5, 3.5] };
  const [stroke] = pictureOf(chart(scalars(1e9, 1, 10)), zoomed).strokes;
  expect(stroke.main.slice(1)).toEqual([0.08, expect.closeTo(0.92)]);
});

test("smoothing starts unbiased and steps over NaN", () => {
  expect(smooth({ steps: [1, 2, 3], values: [4, NaN, 1] }, 0.5)).toEqual([4, NaN, 2]);
});

test("smoothing leaves points that are far apart alone", () => {
  expect(smooth({ steps: [1, 500], values: [4, 1] }, 0.9)[1]).toBeCloseTo(1);
});

test("bytes and seconds get units", () => {
  const label = (value, unit) =>
    pictureOf(chart(scalars(value), { unit }), settings).ticks[0].label;
  expect([label(2 ** 31, "bytes"), label(0.25, "seconds")]).toEqual(["2 GiB", "250 ms"]);
});

test("a loss that explodes goes to a log axis, unless it can be negative", () => {
  const tables = [scalars(2, 1), scalars(2, 1e9), scalars(-2, 1, 1e9)];
  expect(tables.map((table) => prefersLog(chart(table)))).toEqual([false, true, false]);
});

test("the cursor finds the nearest row", () => {
  const rows = [
    { first: 1, last: 8 },
    { first: 20, last: 20 },
  ];
  expect([-3, 8, 13, 15, 99].map((step) => nearestRow(rows, step))).toEqual([0, 0, 0, 1, 1]);
});

test("no line and no average crosses a restart", () => {
  const lines = [{ label: "", table: scalars(1, 1, 9, 9), name: "", color: 0, breaks: [3] }];
  const [{ main }] = pictureOf(chart(null, { lines }), { ...settings, smoothing: 0.9 }).strokes;
  expect(main).toEqual([0.08, 0.08, null, 0.92, 0.92].map((at) => at && expect.closeTo(at)));
});

test("negative values start on a linear axis, whatever the metric asks for", () => {
  expect(prefersLog(chart(scalars(1, [-4, 2]), { log: true }))).toBe(false);
  expect(cellText(scalars([-4, -2]).rows[0], 0)).toBe("-4 to -2");
});
