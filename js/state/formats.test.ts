import { expect, test } from "vitest";
import { narrowestFormat } from "./formats";
import { traceOf } from "./samples";

const { formats } = traceOf([]).structure;

test("the default format follows autocast, but not a stray cast", () => {
  const mostly = Array(20).fill("float32");
  expect(narrowestFormat(formats, [...mostly, ...Array(5).fill("float16")])).toBe("float16");
  expect(narrowestFormat(formats, [...mostly, "float16"])).toBe("float32");
  expect(narrowestFormat(formats, ["complex64"])).toBe("float32");
});
