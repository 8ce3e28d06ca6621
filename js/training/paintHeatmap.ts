/** Paints the heatmap: its cells, the tree beside them and the steps above. */
import { stepTicks } from "./axis";
import { type Box, fitted, labelBelow } from "./canvas";
import { type Ink, MARK_COLORS, pixelOf } from "./colors";
import { EMPTY, type Grid, INF, NAN, ZERO } from "./heat";
import { type Layer, labelled } from "./layers";
import type { Range } from "./series";

/** The height of a row that has room for its label. */
export const LABEL_HEIGHT = 12;
const INDENT = 9;
const CARET = 13;

export const CODES = [
  { code: NAN, label: "NaN", color: MARK_COLORS.nan },
  { code: INF, label: "inf", color: MARK_COLORS.inf },
  { code: ZERO, label: "0", color: MARK_COLORS.zero },
];

/** The rows that get a label when they share `height` pixels. */
function labelledIn(layers: readonly Layer[], height: number, selected: number): number[] {
  const each = height / layers.length;
  return labelled(layers, each >= LABEL_HEIGHT ? 1 : (LABEL_HEIGHT + 2) / each, selected);
}

/** About the room that the longest label needs. Rows squeezed into `height` go by full names. */
export function labelWidth(layers: readonly Layer[], height: number | null): number {
  const widths = height
    ? labelledIn(layers, height, -1).map((i) => (layers[i] as Layer).name.length * 6.5)
    : layers.map(({ label, depth }) => depth * INDENT + CARET + label.length * 6.5);
  return widths.reduce((most, width) => Math.max(most, width), 40) + 12;
}

export function paintCells(
  context: CanvasRenderingContext2D,
  box: Box,
  { columns, bands }: Grid,
  [low, high]: Range,
  ramp: Uint32Array,
): void {
  const image = new ImageData(columns.length, bands);
  const pixels = new Uint32Array(image.data.buffer);
  const marks = new Map(CODES.map(({ code, color }) => [code, pixelOf(color)]));
  const perLevel = 255 / (high - low);
  columns.forEach((levels, x) => {
    for (let band = 0; levels && band < bands; band++) {
      const level = levels[band] as number;
      if (level === EMPTY) continue;
      const shade = Math.min(Math.max((level - low) * perLevel, 0), 255) | 0;
      const pixel = level > ZERO && level < INF ? ramp[shade] : marks.get(level);
      pixels[band * columns.length + x] = pixel as number;
    }
  });
  const cells = new OffscreenCanvas(columns.length, bands);
  cells.getContext("2d")?.putImageData(image, 0, 0);
  context.imageSmoothingEnabled = false;
  context.drawImage(cells, box.left, box.top, box.width, box.height);
}

export function paintLabels(
  context: CanvasRenderingContext2D,
  box: Box,
  layers: readonly Layer[],
  selected: number,
  range: Range,
  ink: Ink,
): void {
  // Above the cells, since a tall heatmap's bottom is out of sight.
  labelBelow(context, { ...box, top: 0, height: 0 }, stepTicks(range, box.width), ink);
  context.textAlign = "right";
  context.fillText("step", box.left - 14, 5);
  const height = box.height / layers.length;
  const roomy = height >= LABEL_HEIGHT;
  context.fillStyle = ink.background;
  for (let i = 1; height >= 7 && i < layers.length; i++) {
    context.fillRect(box.left, Math.round(box.top + i * height) - 1, box.width, 1);
  }
  Object.assign(context, { font: ink.font(11), textBaseline: "middle" });
  for (const i of labelledIn(layers, box.height, selected)) {
    const { name, label, depth, open } = layers[i] as Layer;
    const y = box.top + (i + 0.5) * height;
    if (i === selected) {
      const tall = Math.max(height, LABEL_HEIGHT + 1);
      context.fillStyle = ink.selected;
      context.fillRect(0, y - tall / 2, box.left - 1, tall);
    }
    const left = roomy ? Math.min(depth * INDENT, box.left / 2) + CARET : 0;
    context.fillStyle = ink.muted;
    context.textAlign = roomy ? "left" : "right";
    if (roomy && open !== undefined) context.fillText(open ? "▾" : "▸", left - CARET + 3, y);
    if (!roomy) context.fillRect(box.left - 4, y - 0.5, 4, 1);
    if (i === selected || roomy) context.fillStyle = ink.text;
    const text = fitted(context, roomy ? label : name, box.left - left - 8);
    context.fillText(text, roomy ? left : box.left - 7, y + 0.5);
  }
  if (selected < 0 || selected >= layers.length) return;
  const tall = Math.max(height, 3);
  const top = box.top + (selected + 0.5) * height - tall / 2;
  for (const [color, width] of [
    [ink.background, 3],
    [ink.text, 1],
  ] as const) {
    Object.assign(context, { strokeStyle: color, lineWidth: width });
    context.strokeRect(box.left - 0.5, Math.round(top) - 0.5, box.width + 1, Math.round(tall));
  }
}
