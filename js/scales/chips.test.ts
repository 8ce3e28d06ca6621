import { expect, test } from "vitest";
import { storeOf, traceOf } from "../state/samples";
import { rootOf } from "../state/tree";
import { chipsOf, fitChips } from "./chips";

const store = storeOf(
  traceOf([
    { id: ":a#0", fwd: [1e6], bwd: [Number.NaN] },
    { id: ":b#0", fwd: [1e6] },
    { id: ":c#0", fwd: [1e-9] },
  ]),
);
store.format.value = "float16";
const all = rootOf([...store.structure.value.nodes]);
const words = (chips) => chips.map(({ lead, text, count }) => `${lead} ${text} ${count}`.trim());

test("a chip says its direction", () => {
  expect(words(chipsOf(store, all, "bwd"))).toEqual(["NaN grad"]);
});

test.each([
  [300, ["fwd overflow ×2", "fwd underflow"]],
  [150, ["fwd over ×2", "fwd under"]],
  [120, ["fwd overflow ×2", "+1"]],
  [10, ["fwd over ×2", "+1"]],
])("in %i px, no count is dropped, and what is left out is counted", (width, expected) => {
  const measure = (text) => 5 * text.length;
  expect(words(fitChips(chipsOf(store, all, "fwd"), width, measure))).toEqual(expected);
});
