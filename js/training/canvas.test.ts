import { expect, test } from "vitest";
import { fitted } from "./canvas";

const context = { measureText: (text: string) => ({ width: text.length }) };

test.each([
  [15, "model.layers.11"],
  [13, "…layers.11"],
  [12, "…layers.11"],
  [7, "…rs.11"],
])("a path in %i characters", (width, text) => {
  expect(fitted(context as CanvasRenderingContext2D, "model.layers.11", width)).toBe(text);
});
