import { expect, test } from "vitest";
import type { Stats } from "../state/stats";
import type { Trace } from "../state/trace";
import { colourScale, paintOf } from "./colour";
import { transformer } from "./examples.fixture";
import { buildFlow } from "./flow";
import { readCard, savedBy } from "./readings";
import { buildTree, type Item } from "./tree";

const structure = transformer(4);
const { flow, boxes } = buildTree(buildFlow(structure, false));
const repeat = boxes.find(({ kind }) => kind === "repeat") as Item;

/** Each block's output has one of `sizes` as its gradient; the tensors in `faulty` hold a NaN. */
function traceOf(sizes: number[], faulty = ""): Trace {
  const bwd = structure.nodes.map(({ module, op }) => {
    const size = op === "add" ? sizes[Number(module.slice(2))] : 1;
    return { mean_abs: size, nans: Number(module === faulty), infs: 0 } as Stats;
  });
  return {
    structure,
    bwd,
    fwd: bwd,
    masks: new Set(),
    unusedInfinities: new Set(),
  } as unknown as Trace;
}

test.each([
  ["vanishing", traceOf([1e-9, 1e-6, 1e-3, 1]), "h.0", "1e-9"],
  ["exploding", traceOf([1e6, 1e4, 100, 1]), "h.0", "1e6"],
  ["a spike", traceOf([1, 500, 2, 1]), "h.1", "500"],
  ["where it first dies", traceOf([0, 0, 1e-9, 1]), "h.1", "0"],
  ["a NaN deep inside", traceOf([1e-9, 0, 1, 1], "h.2.fc"), "h.2", "NaN"],
])("a repeat shows its worst member: %s", (_, trace, title, text) => {
  const reading = readCard({ flow, trace, direction: "bwd", metric: "mean_abs" }, repeat);
  expect([reading.worst?.title, reading.text]).toEqual([title, text]);
});

test("saved bytes add up within a box", () => {
  const saved = new Map(
    structure.graphNodes.flatMap(({ label }, i) =>
      label === "GeluBackward0" ? [[i, [["self", "", 100]]]] : [],
    ) as [number, [string, string, number][]][],
  );
  const trace = { saved } as unknown as Trace;
  expect(savedBy(flow, trace, repeat.vertices).bytes).toBe(400);
  expect(savedBy(flow, trace, repeat.children[0]?.vertices ?? []).bytes).toBe(100);
});

test("the colour scale covers every trace given, and its text stays readable", () => {
  const traces = [traceOf([2e-7, 1, 1, 1]), traceOf([1, 1, 0, 30])];
  const scale = colourScale(traces, "bwd", "mean_abs", "light");
  expect([scale.low, scale.high]).toEqual([-7, 2]);
  expect(paintOf(scale, 1e-30)).toEqual({ fill: "rgb(255,250,240)", ink: "#1c1917" });
  expect(paintOf(scale, 1e30)).toEqual({ fill: "rgb(184,79,8)", ink: "#fff" });
});
