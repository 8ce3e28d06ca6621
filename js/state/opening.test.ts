import { expect, test } from "vitest";
import { defaultExpanded } from "./opening";
import { EMPTY_RUN } from "./run";
import { repeated, storeOf, traceOf } from "./samples";
import { Store } from "./store";

const block = (path: string) =>
  ["norm", "attn", "mlp"].flatMap((part) => [`${path}.${part}.weight`, `${path}.${part}:op#0`]);
const transformer = (blocks: number) =>
  traceOf(["body.embed:op#0", ...repeated(blocks, (i) => block(`body.layers.${i}`)), "head:op#0"]);
const opened = (trace) => [...defaultExpanded(trace.structure)];

test.each([6, 32])("a transformer opens on its %i blocks", (blocks) => {
  expect(opened(transformer(blocks))).toEqual(["body", "body.layers"]);
});

test("a thousand blocks stay closed", () => {
  expect(opened(transformer(1000))).toEqual(["body"]);
});

test("a model that fits on one screen opens fully", () => {
  expect(opened(traceOf(["a.weight", "a:op#0", "b:op#0"]))).toEqual(["a", "b"]);
});

test("a module does not open onto one closed module", () => {
  const stages = repeated(4, (i) => repeated(6, (j) => block(`stages.${i}.inner.${j}`)));
  expect(opened(traceOf(stages))).toEqual(["stages"]);
});

test("only the first trace opens the tree, and only if Python has not", () => {
  const store = storeOf(transformer(6));
  store.expanded.value = new Set();
  store.show({ ...EMPTY_RUN, traces: [transformer(6)] });
  expect(store.expanded.value.size).toBe(0);

  const preset = new Store();
  preset.expanded.value = new Set(["head"]);
  preset.show({ ...EMPTY_RUN, traces: [transformer(6)] });
  expect([...preset.expanded.value]).toEqual(["head"]);
});

test("a selection made before the first trace is revealed", () => {
  const store = new Store();
  store.selected.value = "body.layers.2.mlp.weight";
  store.show({ ...EMPTY_RUN, traces: [transformer(6)] });
  expect(store.expanded.value).toContain("body.layers.2.mlp");
});
