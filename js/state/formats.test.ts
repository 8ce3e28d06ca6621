import { expect, test } from "vitest";
import { narrowestFormat } from "./formats";

test("the default format follows autocast, but not a stray cast", () => {
  const mostly = Array(20).fill("float32");
  expect(narrowestFormat([...mostly, ...Array(5).fill("float16")])).toBe("float16");
  expect(narrowestFormat([...mostly, "float16"])).toBe("float32");
  expect(narrowestFormat(["complex64"])).toBe("float32");
});
