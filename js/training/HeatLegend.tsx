import { formatInteger, formatNumber } from "../ui/format";
import type { Scale } from "./heat";
import { CODES } from "./paintHeatmap";
import type { TrainingState } from "./state";

interface Props {
  state: TrainingState;
  scale: Scale;
  stops: string[];
  rows: number;
  /** Whether there are more rows than can be labelled. */
  crowded: boolean;
}

/** The colour ramp with its ends, the marks in sight, and the choice to fit the rows or scroll. */
export function HeatLegend({ state, scale, stops, rows, crowded }: Props) {
  const { range, clipped, codes } = scale;
  const end = (level: number, beyond: string | false) =>
    `${beyond || ""}${state.relative.value ? "×" : ""}${formatNumber(2 ** level)}`;
  return (
    <div class="sw-heatmap-legend">
      {range && (
        <span
          class="sw-heatmap-ramp"
          title="A log scale. Where cells share a pixel, the largest shows."
        >
          {end(range[0], clipped[0] && "≤ ")}
          <i style={{ background: `linear-gradient(to right, ${stops.join()})` }} />
          {end(range[1], clipped[1] && "≥ ")}
        </span>
      )}
      {CODES.filter(({ code }) => codes.has(code)).map(({ label, color }) => (
        <span key={label} data-flag={label}>
          <i style={{ background: color }} />
          {label}
        </span>
      ))}
      {crowded && (
        <button
          type="button"
          class="sw-button"
          aria-pressed={state.fit.value}
          title="Squeeze all rows in, or scroll through them with their labels"
          onClick={() => {
            state.fit.value = !state.fit.value;
          }}
        >
          Fit {formatInteger(rows)} rows
        </button>
      )}
    </div>
  );
}
