import { expect, test } from "vitest";
import { countFlags, flagsOf } from "./flags";
import { formatNamed } from "./formats";
import { type Sketch, traceOf } from "./samples";

const [INF, HALF] = [Infinity, formatNamed("float16")];
const LOWEST = -formatNamed("float32").max;

function flags(sketches: (string | Sketch)[], lossScale = 1) {
  const trace = { ...traceOf(sketches), lossScale };
  return trace.structure.nodes.map((node) => flagsOf(node, trace, HALF).join());
}

test.each([-INF, LOWEST, -1e9])("a mask of %d, and scores it is added to, are no fault", (low) => {
  const found = flags([
    ":input#0",
    { id: ":mul#0", from: [], fwd: [0, low], frozen: true, bwd: null },
    { id: ":add#0", from: [":input#0", ":mul#0"], fwd: [3, low] },
    { id: ":softmax#0", fwd: [1, 0] },
  ]);
  expect(found).toEqual(["", "mask", "mask", ""]);
});

test("an overflow stays a fault when a mask is applied to it", () => {
  const found = flags([
    ":input#0",
    { id: ":matmul#0", fwd: [1, INF] },
    { id: ":masked_fill#0", fwd: [-INF, INF] },
    { id: ":softmax#0", fwd: [NaN, 0] },
  ]);
  expect(found).toEqual(["", "inf", "inf", "nan"]);
});

test("an infinity made from constants is harmless only if it reaches nothing", () => {
  const log = { id: ":log#0", from: [], fwd: [-INF, 2], frozen: true, bwd: null };
  expect(flags([log, ":clamp#0"])).toEqual(["unused", ""]);
  expect(flags([log, { id: ":mul#0", fwd: [INF, 1] }])).toEqual(["inf", "inf"]);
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
