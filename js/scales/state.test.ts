import { describe, expect, test } from "vitest";
import { repeated, storeOf, traceOf } from "../state/samples";
import { ticksOf, zoomed } from "./axis";
import { press } from "./keys";
import { read } from "./reading";
import { nameOf } from "./rows";
import { ScalesState } from "./state";

function stateOf(sketches, expanded = []) {
  const state = new ScalesState(storeOf(traceOf(sketches)));
  state.store.expanded.value = new Set(expanded);
  return state;
}

const names = (state) => state.rows.value.map(nameOf);
const reading = (state, index, direction = "fwd") =>
  read(state.rows.value[index].item, direction, state.viewpoint.value);

const RESIDUAL = [
  ":input#0",
  { id: "f.weight", fwd: [0.125] },
  { id: "f:linear#0", from: [":input#0", "f.weight"], fwd: [64] },
  { id: "f:relu#0", fwd: [0, 8] },
  { id: ":view#0", view: true },
  { id: ":add#0", from: [":input#0", ":view#0"] },
];

describe("rows", () => {
  test("views are pruned unless they are asked for, or selected", () => {
    const state = stateOf(RESIDUAL);
    expect(names(state)).toEqual([":input#0", "f", ":add#0"]);
    state.store.selected.value = ":view#0";
    expect(names(state)).toEqual([":input#0", "f", ":view#0", ":add#0"]);
  });

  test("a module called twice has a row for each call, with that call's output", () => {
    const state = stateOf([
      { id: "act:relu#0", fwd: [3] },
      ":mul#0",
      { id: "act:relu#1", fwd: [5] },
    ]);
    expect(names(state)).toEqual(["act", ":mul#0", "act"]);
    expect([reading(state, 0).value, reading(state, 2).value]).toEqual([3, 5]);
  });

  test("a list of layers interleaves with its parent's ops", () => {
    const state = stateOf(repeated(2, (i) => [`layers.${i}:linear#0`, `:relu#${i}`]));
    expect(names(state)).toEqual(["layers.0", ":relu#0", "layers.1", ":relu#1"]);
  });

  test("an input first read deep inside a module does not split it", () => {
    expect(names(stateOf(["m:a#0", ":input#0", "m:b#0"]))).toEqual([":input#0", "m"]);
  });

  test("a loop unrolled 1,000 times opens folded, and unfolds", () => {
    const steps = repeated(1000, (i) => [`:select#${i}`, `cell:tanh#${i}`]);
    const state = stateOf(steps);
    expect(state.rows.value.map(({ item }) => `${item.label} ${item.visits}`)).toEqual([
      "select 1000",
      "cell 1000",
    ]);
    state.activate(state.rows.value[0]);
    expect(state.rows.value).toHaveLength(1002);
  });

  test("searching and sorting look inside closed modules", () => {
    const state = stateOf(RESIDUAL);
    state.store.search.value = " F  ";
    state.order.value = "fwd largest";
    expect(names(state)).toEqual(["f:linear#0", "f:relu#0", "f.weight"]);
  });

  test("a NaN sorts as the largest, and a missing gradient last", () => {
    const state = stateOf([{ id: ":a#0", bwd: null }, ":b#0", { id: ":c#0", bwd: [NaN, 0] }]);
    state.order.value = "bwd largest";
    expect(names(state)).toEqual([":c#0", ":b#0", ":a#0"]);
    state.order.value = "bwd smallest";
    expect(names(state)).toEqual([":b#0", ":c#0", ":a#0"]);
  });
});

test("arrows pass through pruned views, and skips leave the spine", () => {
  const arrows = stateOf(RESIDUAL, ["f"]).arrows.value.map(({ from, to, lane }) => [
    from,
    to,
    lane,
  ]);
  // Rows: input, f, weight, linear, relu, add.
  expect(arrows).toEqual([
    [0, 3, 0],
    [2, 3, -1],
    [3, 4, 0],
    [0, 5, 1],
    [4, 5, 0],
  ]);
});

describe("bars", () => {
  test("a closed row shows its output, and the extremes inside", () => {
    const expected = { value: 4, span: [8, 8], zeros: true, inside: [0.125, 64] };
    expect(reading(stateOf(RESIDUAL), 1)).toMatchObject(expected);
  });

  test("min/max lines can span all steps, and the pinned step is a ghost", () => {
    const traces = [
      [1, 3],
      [16, 32],
    ].map((fwd, step) => traceOf([{ id: ":a#0", fwd }], step));
    const state = new ScalesState(storeOf(...traces));
    expect(reading(state, 0)).toMatchObject({ value: 24, span: [16, 32], ghost: NaN });
    state.span.value = "all";
    state.store.pinned.value = traces[0];
    expect(reading(state, 0)).toMatchObject({ value: 24, span: [1, 32], ghost: 2 });
  });
});

describe("the axis", () => {
  test("a mask does not stretch it", () => {
    const mask = { id: ":masked_fill#0", fwd: [1, -3.4e38], mask: true };
    expect(stateOf([...RESIDUAL, mask]).range.value).toEqual(stateOf(RESIDUAL).range.value);
  });

  test("it takes in a format's limits only when they are near", () => {
    const state = stateOf([{ id: ":a#0", fwd: [100], bwd: [1e-5] }]);
    expect(state.range.value).toEqual([-18, 8]);
    state.store.format.value = "float16";
    expect(state.range.value).toEqual([-26, 18]);
  });

  test("zooming keeps the point under the pointer, and stays within float64", () => {
    expect(zoomed([-20, 20], 0.5, 0.75)).toEqual([-5, 15]);
    expect(zoomed([-20, 20], 1e9)).toEqual([-1080, 1030]);
    expect(ticksOf([-26, 18], 400)).toEqual([-24, -16, -8, 0, 8, 16]);
  });
});

test("keys walk the tree, past two rows of one module", () => {
  const state = stateOf(["act:relu#0", ":mul#0", "act:relu#1"]);
  const keys = ["ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "ArrowLeft"];
  const visited = keys.map((key) => press(state, key, 10) && state.current.value);
  expect(visited).toEqual([0, 1, 2, 3, 4, 3]);
  expect(press(state, "x", 10)).toBe(false);
});
