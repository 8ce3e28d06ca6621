import { expect, test } from "vitest";
import { matcher } from "./focus";
import { Bands, EMPTY, firstValues, gridOf, INF, joinTables, NAN, scaleOf, ZERO } from "./heat";
import { firstLevels, labelled, layersOf, stepLevel } from "./layers";
import { scalars, tableOf } from "./samples";

const tree = tableOf(["h.0.w", "h.0.b", "h.1.w", "head.w", "h.0", "h.1", "head"], []);
const names = (open, search = "") =>
  layersOf(tree, new Set(open), matcher(search)).map((l) => l.name);

function levels(
  table,
  width,
  { bands = table.names.length, bases = null, end = 0, linear = false, restarts = [] } = {},
) {
  const reader = new Bands(layersOf(table, new Set(), null), bands, bases, linear);
  return gridOf(
    table.rows,
    reader,
    [0.5, Math.max(table.rows.length + 0.5, end)],
    width,
    end,
    restarts,
  );
}
const cells = (grid) => grid.columns.map((column) => column && [...column]);

test("rows follow the drill-down and the search", () => {
  expect(names([])).toEqual(["h", "head"]);
  expect(names(["h", "h.1"])).toEqual(["h", "h.0", "h.1", "h.1.w", "head"]);
  expect(names([], ".w")).toEqual(["h.0.w", "h.1.w", "head.w"]);
  expect(names(["h.0"], "h.0")).toEqual(["h.0", "h.0.w", "h.0.b"]);
});

test("a container with no value of its own shows the modules in it", () => {
  expect(layersOf(tree, new Set(), null)[0].columns).toEqual([4, 5]);
});

test("levels open and close one at a time", () => {
  const open = new Set(["h"]);
  const next = stepLevel(layersOf(tree, open, null), open, true);
  expect([...next]).toEqual(["h", "h.0", "h.1", "head"]);
  expect([...stepLevel(layersOf(tree, next, null), next, false)]).toEqual(["h", "head"]);
});

test("with no trace, the tree opens as far as one screen", () => {
  const deep = Array.from({ length: 20 }, (_, i) => `net.h.${i}.w`);
  expect([...firstLevels(tableOf(deep, []))]).toEqual(["net", "net.h"]);
});

test("crowded labels go to the selection and to the outer modules", () => {
  const layers = layersOf(tree, new Set(["h", "h.0", "h.1", "head"]), null);
  expect(labelled(layers, 3, 3).map((i) => layers[i].name)).toEqual(["h.0.b", "h", "head"]);
});

test("cells are log2 of the value, or a mark", () => {
  const table = tableOf(["a", "b", "c", "d", "e"], [[8, 0, NaN, Infinity, null]]);
  expect(cells(levels(table, 1))).toEqual([[3, ZERO, NAN, INF, EMPTY]]);
});

test("one spike and one NaN among a million cells stay in sight", () => {
  const rows = Array.from({ length: 1000 }, () => new Array(1000).fill(1));
  [rows[503][777], rows[20][5]] = [1024, NaN];
  const table = tableOf(Object.keys(rows), rows);
  const grid = cells(levels(table, 100, { bands: 100 }));
  expect([grid[50][77], grid[2][0]]).toEqual([10, NAN]);
  expect(grid.flat().filter((level) => level !== 0)).toHaveLength(2);
});

test("a sparse metric's last capture reaches the end of the run", () => {
  expect(cells(levels(tableOf(["a"], [[2]]), 3, { end: 30.5 }))).toEqual([[1], [1], [1]]);
});

test("relative levels start from each layer's first value that is not zero", () => {
  const table = tableOf(["a"], [[0], [4], [16]]);
  expect(cells(levels(table, 3, { bases: firstValues(table) }))).toEqual([[ZERO], [0], [2]]);
});

test("an explosion does not wash out the steps before it", () => {
  const values = [...Array.from({ length: 49 }, (_, i) => [2 ** (i % 4)]), [1e30], [NaN]];
  const { range, clipped, codes } = scaleOf(levels(tableOf(["a"], values), 51), false);
  expect([range[0], clipped, [...codes]]).toEqual([0, [false, true], [NAN]]);
  expect(range[1]).toBeLessThan(6);
});

test("scalars logged per layer join into a table", () => {
  const table = joinTables(new Map(Object.entries({ "a/x": scalars(1, 2), b: scalars(3) })));
  expect(table.names).toEqual(["a.x", "b"]);
  expect(table.rows.flatMap((row) => [...row.high])).toEqual([1, 3, 2, NaN]);
});

test("on a linear scale a cell keeps its sign, and the value furthest from zero wins a pixel", () => {
  const table = tableOf(
    ["a", "b"],
    [
      [-8, 0],
      [3, [-2, 1]],
    ],
  );
  expect(cells(levels(table, 2, { linear: true }))).toEqual([
    [-8, 0],
    [3, -2],
  ]);
  expect(cells(levels(table, 1, { linear: true }))).toEqual([[-8, -2]]);
  expect(scaleOf(levels(table, 2, { linear: true }), true).range).toEqual([-8, 8]);
});

test("a capture's colour stops at a restart", () => {
  const grid = levels(tableOf(["a"], [[2]]), 4, { end: 4.5, restarts: [3] });
  expect(cells(grid)).toEqual([[1], [1], null, null]);
});
