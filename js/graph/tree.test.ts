import { expect, test } from "vitest";
import type { Structure } from "../state/trace";
import { recurrent, tangle, transformer } from "./examples.fixture";
import { buildFlow } from "./flow";
import { findRepeats } from "./repeats";
import { buildTree, type Item } from "./tree";

const treeOf = (structure: Structure) => buildTree(buildFlow(structure, false));
const summary = (box?: Item) =>
  box?.children.map(({ title, members }) =>
    members.length ? `${title} ×${members.length}` : title,
  );

test("repeats are found with their shortest period", () => {
  expect(findRepeats([..."xababababycccz"], () => true)).toEqual([
    { start: 1, period: 2, count: 4 },
    { start: 10, period: 1, count: 3 },
  ]);
});

test("three or more equal blocks fold", () => {
  const { root } = treeOf(transformer(6));
  expect(summary(root)).toEqual(["embed", "h", "head", "output"]);
  expect(summary(root.children[1])).toEqual(["Layer ×6"]);
  expect(summary(treeOf(transformer(2)).root.children[1])).toEqual(["h.0", "h.1"]);
});

test("1,000 unrolled steps fold, and open in hundreds and tens", () => {
  const { root } = treeOf(recurrent(1000));
  expect(summary(root)).toEqual(["input", "cell, tanh ×1000", "stack", "output"]);
  const hundreds = root.children[1]?.children;
  expect(hundreds?.length).toBe(10);
  expect(summary(hundreds?.[9])?.at(-1)).toBe("#991 – #1000 ×10");
});

test.each([
  ["a chain that never repeats", tangle(1, 5000, 1)],
  ["a recurrent net", recurrent(1000)],
  ["modules that are entered again and again", tangle(2, 400, 6, ["", "a", "a.x", "b"])],
])("%s: small boxes, unique keys, and every vertex once", (_, structure) => {
  const { boxes, leaves } = treeOf(structure);
  expect(Math.max(...boxes.map(({ children }) => children.length))).toBeLessThanOrEqual(48);
  const items = boxes.flatMap(({ children }) => children);
  expect(new Set(items.map(({ key }) => key)).size).toBe(items.length);
  expect(items.filter(({ kind }) => kind === "vertex").length).toBe(leaves.length);
  const sorted = (vertices: number[]) => vertices.toSorted((a, b) => a - b);
  for (const { vertices, children } of boxes) {
    expect(sorted(children.flatMap((child) => child.vertices))).toEqual(sorted(vertices));
  }
});
