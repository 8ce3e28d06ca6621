import { expect, test } from "vitest";
import { countFlags, flagsOf } from "./flags";
import { formatNamed, type Sketch, traceOf } from "./samples";

const [INF, HALF] = [Infinity, formatNamed("float16")];

function flags(sketches: (string | Sketch)[], lossScale = 1) {
  const trace = { ...traceOf(sketches), lossScale };
  return trace.structure.nodes.map((node) => flagsOf(node, trace, HALF).join());
}

test("an infinity is a fault unless Python says that it is a mask's", () => {
  const sketches = [
    { id: ":add#0", fwd: [3, -INF], mask: true },
    { id: ":exp#0", fwd: [1, INF] },
    { id: ":softmax#0", fwd: [NaN, 0] },
  ];
  expect(flags(sketches)).toEqual(["mask", "inf", "nan"]);
});

test("gradients meet the format's limits at their scaled size", () => {
  const sketches = [
    { id: ":a#0", bwd: [1e-9, 2e-9] },
    { id: ":b#0", bwd: [2, 3] },
  ];
  expect(flags(sketches)).toEqual(["under", ""]);
  expect(flags(sketches, 65536)).toEqual(["", "over"]);
});

test("weights are frozen, cut off or stuck, and a module is frozen only as a whole", () => {
  const sketches = [
    { id: "m.frozen", frozen: true, bwd: null },
    { id: "m.cut", bwd: null },
    { id: "m.stuck", bwd: [0, 0] },
    "m:op#0",
  ];
  expect(flags(sketches)).toEqual(["frozen", "cut", "stuck", ""]);
  const trace = traceOf(sketches);
  expect(countFlags(trace.structure.nodes, trace, HALF).flat()).toEqual(["cut", 1, "stuck", 1]);
});
