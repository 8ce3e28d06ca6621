import { expect, test } from "vitest";
import { groupedCharts, mainCharts } from "./catalog";
import { focusOf, matcher } from "./focus";
import { runOf, scalars, tableOf } from "./samples";

test("a selected layer takes over the charts that it has values for", () => {
  const run = runOf(
    { weight_norm: scalars(5), loss: scalars(1), skipped: scalars(0) },
    { weight_norm: tableOf(["a.weight", "a"], [[3, 3]]) },
  );
  const shown = (focus) => mainCharts(run, focus).map(({ key, lines }) => [key, lines[0].name]);
  expect(shown("a.relu")).toEqual([
    ["loss", ""],
    ["weight_norm", "a"],
  ]);
  expect(shown("b")[1]).toEqual(["weight_norm", ""]);
});

test("the unclipped norm is drawn only if clipping changed something", () => {
  const lines = (before) =>
    mainCharts(runOf({ grad_norm: scalars(1, 1), grad_norm_unclipped: before }), "")[0].lines;
  expect([lines(scalars(1, 1)).length, lines(scalars(1, 7)).length]).toEqual([1, 2]);
});

test("hundreds of scalars of one family share a chart, which follows search and selection", () => {
  const names = Array.from({ length: 300 }, (_, i) => `observer/norm/h.${i}.weight`);
  const run = runOf(Object.fromEntries([...names, "accuracy"].map((name) => [name, scalars(1)])));
  const [observer, logged] = groupedCharts(run, "", null);
  expect([observer.name, observer.charts.length, logged.name]).toEqual(["observer", 1, "logged"]);
  expect(observer.charts[0].note).toContain("6 of 300");
  const labels = (groups) => groups.flatMap((g) => g.charts[0].lines.map(({ label }) => label));
  expect(labels(groupedCharts(run, "h.2", null))).toEqual(["h.2.weight", "accuracy"]);
  expect(labels(groupedCharts(run, "", matcher("NORM 299")))).toEqual(["h.299.weight"]);
});

test("an op stands for its module, even with no trace", () => {
  const selections = [null, "a.b:split#0[1]", ":add#2", "a.weight"];
  expect(selections.map((id) => focusOf(id, null))).toEqual(["", "a.b", "", "a.weight"]);
});
