import { expect, test } from "vitest";
import { quantile, slicesOf, spanOf } from "./distribution";

const stats = (expLow, counts, more = {}) => ({
  ...{ expLow, expCounts: Float64Array.from(counts), zeros: 0, nans: 0, infs: 0 },
  ...more,
});
const nodes = [
  { id: "a.weight", module: "a", kind: "parameter" },
  { id: "a.bias", module: "a", kind: "parameter" },
  { id: "a:linear#0", module: "a", kind: "activation" },
  { id: "act:relu#0", module: "act", kind: "activation" },
].map((node, index) => ({ ...node, index }));
const trace = {
  step: 7,
  structure: { nodes, byId: new Map(nodes.map((n) => [n.id, n])), outputs: new Map([["a", 2]]) },
  fwd: [stats(-2, [1, 2]), stats(-1, [10, 0, 5], { zeros: 3 }), stats(4, [8]), stats(5, [2])],
  bwd: [stats(-9, [3], { nans: 1 }), null, stats(-5, [8]), stats(-6, [2])],
};

test("a module's weights and gradients add up, and its output stands for its activations", () => {
  const { weights, gradients, activations } = slicesOf(trace, "a");
  expect(weights).toMatchObject({ edges: [-2, -1, 0, 1, 2], counts: [1, 12, 0, 5], zeros: 3 });
  expect(gradients).toMatchObject({ step: 7, edges: [-9, -8], nonFinite: 1 });
  expect(activations.edges).toEqual([4, 5]);
});

test("a module with no weights shows the gradient of its activations", () => {
  const { weights, gradients } = slicesOf(trace, "act");
  expect([weights, gradients.edges]).toEqual([null, [-6, -5]]);
});

test("a parameter stands alone, and the whole model has everything", () => {
  expect(slicesOf(trace, "a.weight").weights.counts).toEqual([1, 2]);
  expect(slicesOf(trace, "").activations.counts).toEqual([8, 2]);
});

test("quantiles interpolate inside a bin", () => {
  expect(quantile({ edges: [0, 1, 2], counts: [1, 3] }, 0.625)).toBe(1.5);
});

test("a few huge values do not flatten the rest", () => {
  const counts = [1000, ...new Array(126).fill(0), 1];
  const edges = Array.from({ length: 129 }, (_, i) => i);
  expect(spanOf([{ edges, counts }], true)).toEqual([0, 13]);
});
