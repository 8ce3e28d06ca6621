/** Paints a distribution over time: a column for each step, shaded by density, with its median. */
import { formatPowerOfTwo } from "../ui/format";
import { linearTicks, share, tickLabel } from "./axis";
import { type Box, labelBelow } from "./canvas";
import type { Ink } from "./colors";
import { quantile, type Slice, spanOf, sum } from "./distribution";

export function sliceBox(width: number, height: number): Box {
  return { left: 32, top: 5, width: width - 38, height: height - 23 };
}

export function paintSlices(
  context: CanvasRenderingContext2D,
  box: Box,
  slices: readonly Slice[],
  exponents: boolean,
  color: string,
  ink: Ink,
): void {
  const span = spanOf(slices, exponents);
  const snap = (at: number) => Math.round(at * devicePixelRatio) / devicePixelRatio;
  const x = (index: number) => snap(box.left + (index / slices.length) * box.width);
  const y = (value: number) =>
    snap(box.top + (1 - Math.min(Math.max(share(span, value), 0), 1)) * box.height);

  Object.assign(context, { font: ink.font(10), textAlign: "right", textBaseline: "middle" });
  for (const tick of linearTicks(span, Math.max(box.height / 18, 2), exponents ? 1 : 0)) {
    context.fillStyle = ink.muted;
    context.fillText(exponents ? formatPowerOfTwo(tick) : tickLabel(tick), box.left - 4, y(tick));
    context.fillStyle = ink.grid;
    context.fillRect(box.left, y(tick), box.width, 1);
  }

  slices.forEach(({ edges, counts, zeros, nonFinite }, index) => {
    const [left, width] = [x(index), x(index + 1) - x(index)];
    const edge = (i: number) => edges[i] as number;
    const densities = counts.map((count, i) => count / (edge(i + 1) - edge(i) || 1));
    const most = densities.reduce((a, b) => Math.max(a, b), 0);
    context.fillStyle = color;
    densities.forEach((density, i) => {
      if (!density) return;
      // Even a single value gets some ink: outliers are what people look for.
      context.globalAlpha = 0.08 + 0.87 * (density / most) ** 0.7;
      context.fillRect(left, y(edge(i + 1)), width, y(edge(i)) - y(edge(i + 1)));
    });
    context.fillStyle = ink.muted;
    context.globalAlpha = Math.sqrt(zeros / (zeros + sum(counts) || 1));
    context.fillRect(left, box.top + box.height + 1, width, 3);
    context.globalAlpha = 1;
    context.fillStyle = ink.error;
    if (nonFinite) context.fillRect(left, box.top - 4, width, 4);
  });

  context.beginPath();
  slices.forEach((slice, index) => {
    const median = quantile(slice, 0.5);
    if (Number.isNaN(median)) return;
    if (!index || !sum(slices[index - 1]?.counts ?? [])) context.moveTo(x(index), y(median));
    context.lineTo(x(index + 0.5), y(median));
    if (!sum(slices[index + 1]?.counts ?? [])) context.lineTo(x(index + 1), y(median));
  });
  Object.assign(context, { strokeStyle: ink.text, lineWidth: 1 });
  context.stroke();

  const spacing = 7 * String(slices.at(-1)?.step).length + 12;
  const every = Math.ceil(slices.length / Math.max(Math.floor(box.width / spacing), 1));
  const ticks = slices
    .map(({ step }, index) => ({ at: (index + 0.5) / slices.length, label: String(step) }))
    .filter((_, index) => (slices.length - 1 - index) % every === 0);
  labelBelow(context, box, ticks, ink);
}
