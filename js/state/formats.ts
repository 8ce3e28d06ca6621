/** The limits of floating-point formats, by torch's names for them, widest first. */
export interface NumberFormat {
  label: string;
  max: number;
  smallestNormal: number;
  smallestSubnormal: number;
}

function format(label: string, max: number, minExponent: number, mantissa: number): NumberFormat {
  const smallestNormal = 2 ** minExponent;
  return { label, max, smallestNormal, smallestSubnormal: smallestNormal * 2 ** -mantissa };
}

export const FORMATS: ReadonlyMap<string, NumberFormat> = new Map([
  ["float64", format("float64", Number.MAX_VALUE, -1022, 52)],
  ["float32", format("float32", (2 - 2 ** -23) * 2 ** 127, -126, 23)],
  ["bfloat16", format("bfloat16", (2 - 2 ** -7) * 2 ** 127, -126, 7)],
  ["float16", format("float16", 65504, -14, 10)],
  ["float8_e5m2", format("FP8 E5M2", 57344, -14, 2)],
  ["float8_e5m2fnuz", format("FP8 E5M2 fnuz", 57344, -15, 2)],
  ["float8_e4m3fn", format("FP8 E4M3", 448, -6, 3)],
  ["float8_e4m3fnuz", format("FP8 E4M3 fnuz", 240, -7, 3)],
  ["float4_e2m1fn", format("FP4 E2M1", 6, 0, 1)],
]);

/** The format with the least range that a tenth of these dtypes are in: autocast mixes several. */
export function narrowestFormat(dtypes: readonly string[]): string {
  const common = (name: string): boolean =>
    dtypes.filter((dtype) => dtype === name).length > dtypes.length / 10;
  return [...FORMATS.keys()].findLast(common) ?? "float32";
}

export function formatNamed(name: string): NumberFormat {
  const found = FORMATS.get(name);
  if (!found) throw new Error(`${name} is not a known number format.`);
  return found;
}
