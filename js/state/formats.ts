/** Number formats. Their table comes from `scalewidget/data/formats.py`, with each structure. */
import type { Structure } from "./trace";

export interface NumberFormat {
  label: string;
  max: number;
  smallestNormal: number;
  smallestSubnormal: number;
}

type Formats = Structure["formats"];

/** The format with the least range that a tenth of these dtypes are in: autocast mixes several. */
export function narrowestFormat(formats: Formats, dtypes: readonly string[]): string {
  const common = (name: string): boolean =>
    dtypes.filter((dtype) => dtype === name).length > dtypes.length / 10;
  return [...formats.keys()].findLast(common) ?? "float32";
}

export function formatNamed(formats: Formats, name: string): NumberFormat {
  const found = formats.get(name);
  if (!found) throw new Error(`${name} is not a known number format.`);
  return found;
}

const storageKey = (model: string): string => `scalewidget.format ${model}`;

/** The format last chosen for a model in this browser tab: it outlives a reload and a new widget. */
export function recallFormat(model: string): string | null {
  try {
    return sessionStorage.getItem(storageKey(model));
  } catch {
    return null; // A sandboxed frame has no storage.
  }
}

export function rememberFormat(model: string, name: string): void {
  try {
    sessionStorage.setItem(storageKey(model), name);
  } catch {
    // The choice then lasts as long as the widget.
  }
}
