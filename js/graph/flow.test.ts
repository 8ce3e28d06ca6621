import { expect, test } from "vitest";
import { Example, transformer } from "./examples.fixture";
import { buildFlow, type Flow } from "./flow";
import { reach, verticesOf } from "./reach";

const edgesOf = ({ vertices }: Flow) =>
  vertices.flatMap(({ title, sources }) => sources.map((s) => `${vertices[s]?.title} > ${title}`));

test("with bookkeeping, the flow is the autograd graph", () => {
  const structure = transformer(3);
  const { vertices } = buildFlow(structure, true);
  expect(vertices.length).toBe(structure.graphNodes.length);
  const edges = vertices.flatMap(({ nodes, sources }) =>
    sources.map((s) => [vertices[s]?.nodes[0], nodes[0]]),
  );
  expect(edges.sort()).toEqual([...structure.graphEdges].sort());
});

test("a hidden view is bridged, and its producer stands in for it", () => {
  const flow = buildFlow(transformer(1), false);
  expect(edgesOf(flow)).toContain("linear > gelu");
  const view = flow.structure.nodes.find(({ op }) => op === "view");
  expect(verticesOf(flow, view?.id ?? "").map((v) => flow.vertices[v]?.title)).toEqual(["linear"]);
});

test("frozen and detached tensors are drawn, with the reason that gradients stop", () => {
  const e = new Example();
  const frozen = e.op("a", "linear", e.input(), e.parameter("a.weight", false));
  const live = e.op("b", "mul", frozen, e.parameter("b.weight"));
  const flow = buildFlow(e.finish(e.op("", "add", live, e.op("", "detach", live))), false);
  expect(flow.vertices.map(({ title, stop }) => [title, stop])).toEqual([
    ["input", "no grad"],
    ["weight", "frozen"],
    ["linear", "no grad"],
    ["weight", null],
    ["mul", null],
    ["detach", "detached"],
    ["add", null],
    ["output", null],
  ]);
  expect(edgesOf(flow)).toEqual(
    expect.arrayContaining(["linear > mul", "mul > detach", "detach > add"]),
  );
});

test("what comes only from constants is bookkeeping", () => {
  const e = new Example();
  const mask = e.op("", "triu", e.op("", "ones"));
  const structure = e.finish(e.op("", "add", e.parameter("w"), mask));
  expect(edgesOf(buildFlow(structure, false))).toEqual(["w > add", "add > output"]);
  expect(edgesOf(buildFlow(structure, true))).toContain("ones > triu");
});

test("reach follows one side only", () => {
  const flow = buildFlow(transformer(1), false);
  const seeds = verticesOf(flow, "h.0.fc");
  const titles = (side: "sources" | "targets") =>
    [...reach(flow, seeds, side)].sort().map((v) => flow.vertices[v]?.title);
  expect(titles("sources")).toEqual(["weight", "embedding", "weight", "linear"]);
  expect(titles("targets")).toEqual(["weight", "linear", "gelu", "add", "linear", "output"]);
});

test("an op's several nodes merge into one card, and only the last has its values", () => {
  const e = new Example();
  const loss = e.op("", "softmax", e.parameter("w"));
  e.extend(loss, "NllBackward0");
  const structure = e.finish(loss);
  const ops = (all: boolean) =>
    buildFlow(structure, all)
      .vertices.filter(({ role }) => role === "op")
      .map(({ title, inner, nodes }) => [title, inner, nodes]);
  expect(ops(false)).toEqual([["softmax", false, [1, 2]]]);
  expect(ops(true)).toEqual([
    ["SoftmaxBackward0", true, [1]],
    ["NllBackward0", false, [2]],
  ]);
});
