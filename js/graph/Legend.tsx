/** The key to colours and shapes. It is SVG, so that a downloaded picture can carry it. */
import { METRIC_LABELS } from "../state/metrics";
import { formatNumber } from "../ui/format";
import { outlineOf } from "./Card";
import { type ColourScale, paintAt } from "./colour";
import type { Measure } from "./labels";
import type { Gauge } from "./readings";

export const LEGEND_HEIGHT = 24;
const [CELLS, CELL] = [24, 4];
const KEYS = [
  ["parameter", "parameter", "value"],
  ["input", "input", "value"],
  ["output", "output", "value"],
  ["no value", "op", "none"],
  ["NaN or inf", "op", "fault"],
] as const;

interface LegendProps {
  gauge: Gauge;
  scale: ColourScale;
  measure: Measure;
  /** Keys that would pass this are left out. */
  width: number;
}

export function Legend({ gauge: { direction, metric }, scale, measure, width }: LegendProps) {
  let x = 0;
  const take = (room: number) => {
    x += room;
    return x - room;
  };
  const text = (words: string, gap: number) => (
    <text class="sw-graph-note" x={take(measure(words, "small") + gap)} y={16}>
      {words}
    </text>
  );
  const power = (exponent: number) => formatNumber(Number(`1e${exponent}`));
  const parts = [
    text(`${direction === "fwd" ? "forward" : "gradient"} ${METRIC_LABELS[metric]}`, 10),
    text(`≤ ${power(scale.low)}`, 4),
    Array.from({ length: CELLS }, (_, cell) => {
      const { fill } = paintAt(scale, cell / (CELLS - 1));
      return <rect key={cell} x={take(CELL)} y={8} width={CELL + 1} height={9} fill={fill} />;
    }),
    text(`\u00a0 ≥ ${power(scale.high)}`, 20),
  ];
  for (const [name, looks, status] of KEYS) {
    if (x + 22 + measure(name, "small") > width) break;
    parts.push(
      <g class="sw-graph-card" data-status={status} transform={`translate(${take(22)} 7)`}>
        <path class="sw-graph-face" d={outlineOf(looks, 17, 10)} />
      </g>,
      text(name, 14),
    );
  }
  return (
    <svg class="sw-graph-legend" width={x} height={LEGEND_HEIGHT} role="img" aria-label="Legend">
      {parts}
    </svg>
  );
}
