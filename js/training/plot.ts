/** Draws a `Picture` with uPlot. The cursor and zoom are `StepOverlay`'s, shared with the heatmap. */
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { share, stepTicks, type Tick } from "./axis";
import type { Box } from "./canvas";
import type { Ink } from "./colors";
import type { Flag, Picture, Stroke } from "./picture";
import type { Range } from "./series";

const MARGIN = { left: 46, top: 7, right: 10, bottom: 19 };
/** With at least this many pixels for each point, the points are drawn too. */
const DOT_SPACE = 11;

export interface Scene {
  picture: Picture;
  range: Range;
  width: number;
  height: number;
  ink: Ink;
}

/** Where the lines go in a chart of this size. */
export function plotBox(width: number, height: number, ticks: readonly Tick[]): Box {
  const { top, right, bottom } = MARGIN;
  const left = Math.max(
    MARGIN.left,
    ...ticks.map(({ label }) => Math.ceil(label.length * 6.6) + 4),
  );
  return { left, top, width: width - left - right, height: height - top - bottom };
}

export class Plot {
  private chart: uPlot | null = null;
  private look = "";
  private scene!: Scene;

  constructor(private readonly element: HTMLElement) {}

  draw(scene: Scene): void {
    this.scene = scene;
    const { picture, width, height, ink } = scene;
    // Drawn last to first, so that a chart's main line lies on top, but for dashes it would hide.
    const strokes = picture.strokes.toReversed().sort((a, b) => +a.dashed - +b.dashed);
    const tables = strokes.map(({ steps, raw, main }) =>
      raw ? [steps, raw, main] : [steps, main],
    );
    const data = uPlot.join(tables as uPlot.AlignedData[]);
    const look = JSON.stringify([
      ink,
      strokes.map((one) => [ink.line(one.color), one.dashed, !one.raw]),
    ]);
    if (look !== this.look) this.destroy();
    this.look = look;
    const chart = this.chart ?? new uPlot(this.options(strokes), data, this.element);
    this.chart = chart;
    chart.batch(() => {
      // Our y scale is always 0 to 1, so uPlot would see no reason to ask for new ticks or a new
      // width for their labels. Setting the size, even to the same one, makes it ask.
      chart.setSize({ width, height });
      chart.setData(data);
    });
  }

  destroy(): void {
    this.chart?.destroy();
    this.chart = null;
  }

  private options(strokes: Stroke[]): uPlot.Options {
    const { width, height, ink } = this.scene;
    const axis = {
      stroke: ink.muted,
      font: ink.font(10),
      ticks: { show: false },
      gap: 5,
      space: 1,
    };
    const box = () => plotBox(this.scene.width, 0, this.scene.picture.ticks);
    const steps = () => stepTicks(this.scene.range, box().width);
    // uPlot draws through a gap and then clips it out. A steep line would leave stubs at its ends.
    const gaps: uPlot.Series.GapsRefiner = (_chart, _series, _from, _to, found) =>
      found.map(([left, right]) => [left - uPlot.pxRatio, right + uPlot.pxRatio]);
    const series = strokes.flatMap(({ color, dashed, raw }) => {
      const line = {
        stroke: ink.line(color),
        width: 1.4,
        points: { show: false },
        pxAlign: 0,
        gaps,
      };
      const main = dashed ? { ...line, dash: [4 * uPlot.pxRatio, 3 * uPlot.pxRatio] } : line;
      return raw ? [{ ...line, width: 1, alpha: 0.25 }, main] : [main];
    });
    return {
      ...{ width, height, series: [{}, ...series] },
      padding: [MARGIN.top, MARGIN.right, 0, 0],
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: () => [...this.scene.range] },
        y: { range: () => [0, 1] },
      },
      axes: [
        {
          ...{ ...axis, size: MARGIN.bottom, grid: { show: false } },
          border: { show: true, stroke: ink.grid, width: 1 },
          splits: (_, __, low, high) => steps().map(({ at }) => low + at * (high - low)),
          values: () => steps().map(({ label }) => label),
        },
        {
          ...{ ...axis, size: () => box().left, grid: { stroke: ink.grid, width: 1 } },
          splits: () => this.scene.picture.ticks.map(({ at }) => at),
          values: () => this.scene.picture.ticks.map(({ label }) => label),
        },
      ],
      hooks: { draw: [({ ctx }) => decorate(ctx, this.scene)] },
    };
  }
}

/** What uPlot's lines leave out: the bands of thinned buckets, dots and flags. */
function decorate(context: CanvasRenderingContext2D, scene: Scene): void {
  const { picture, range, ink } = scene;
  const box = plotBox(scene.width, scene.height, picture.ticks);
  const x = (step: number) => box.left + share(range, step) * box.width;
  const y = (position: number) => box.top + (1 - position) * box.height;
  context.save();
  context.scale(uPlot.pxRatio, uPlot.pxRatio);
  context.beginPath();
  context.rect(box.left - 3, 0, box.width + 6, box.top + box.height + 1);
  context.clip();
  for (const { color, dashed, steps, main, raw, low } of picture.strokes.toReversed()) {
    context.fillStyle = ink.line(color);
    if (low) {
      const tops = raw ?? main;
      context.beginPath();
      for (let start = 0, end = 0; start < steps.length; start = end + 1) {
        for (end = start; tops[end] != null; ) end++;
        const edge = (positions: (number | null)[]) =>
          steps
            .slice(start, end)
            .map((step, i) => [x(step), y(positions[start + i] ?? 0)] as const);
        [...edge(tops), ...edge(low).reverse()].forEach((point, i) => {
          context[i ? "lineTo" : "moveTo"](...point);
        });
      }
      context.globalAlpha = 0.3;
      context.fill();
      context.globalAlpha = 1;
    }
    const few = steps.length * DOT_SPACE <= box.width;
    context.beginPath();
    main.forEach((position, i) => {
      if (position === null || !(few || (main[i - 1] == null && main[i + 1] == null))) return;
      const radius = (few ? 2.4 : 1.7) + (dashed ? 1 : 0);
      context.moveTo(x(steps[i] as number) + radius, y(position));
      context.arc(x(steps[i] as number), y(position), radius, 0, 2 * Math.PI);
    });
    Object.assign(context, { strokeStyle: ink.line(color), lineWidth: 1 }).setLineDash([]);
    if (dashed) context.stroke();
    else context.fill();
  }
  for (const flag of ["zero", "skipped", "inf", "nan"] as const) {
    const pixels = new Set(picture.flags[flag].map((step) => Math.round(x(step))));
    drawFlags(context, flag, [...pixels], box, ink);
  }
  context.restore();
}

/** A shade behind each flagged step, and the flag's glyph wherever there is room for one. */
function drawFlags(
  context: CanvasRenderingContext2D,
  flag: Flag,
  xs: number[],
  box: Box,
  ink: Ink,
) {
  const { glyph, ink: color } = FLAGS[flag];
  const atTop = flag === "nan" || flag === "inf";
  Object.assign(context, { fillStyle: ink[color], font: ink.font(9), globalAlpha: 0.22 });
  Object.assign(context, { textAlign: "center", textBaseline: "middle" });
  if (flag !== "zero") for (const x of xs) context.fillRect(x - 0.5, box.top, 1, box.height);
  context.globalAlpha = 1;
  let free = -Infinity;
  for (const x of xs.sort((a, b) => a - b)) {
    if (x < free) continue;
    context.fillText(glyph, x, atTop ? box.top - 1 : box.top + box.height - 3);
    free = x + 8;
  }
}

export const FLAGS = {
  nan: { glyph: "✕", ink: "error", label: "NaN" },
  inf: { glyph: "▲", ink: "error", label: "inf" },
  zero: { glyph: "▼", ink: "muted", label: "≤ 0" },
  skipped: { glyph: "◆", ink: "warning", label: "skipped" },
} as const;
