/** The axis above the rows, and the grid and format limits behind them. */
import { heldScale } from "../state/flags";
import { DIRECTIONS } from "../state/protocol";
import { formatNumber, formatPowerOfTwo } from "../ui/format";
import type { Measure } from "../ui/measure";
import { ticksOf } from "./axis";
import { type Layout, ZERO_LANE } from "./layout";
import type { ScalesState } from "./state";

interface AxisProps {
  state: ScalesState;
  layout: Layout;
}

interface Limit {
  kind: "max" | "normal" | "subnormal";
  text: string;
  value: number;
  /** Whether this is the limit as a scaled gradient meets it. */
  scaled: boolean;
}

function limitsOf({ store }: ScalesState): Limit[] {
  const { label, max, smallestNormal, smallestSubnormal } = store.limits.value;
  const trace = store.trace.value;
  if (!trace || store.metric.value === "numel") return [];
  const plain: Limit[] = [
    { kind: "max", text: `${label} max`, value: max, scaled: false },
    { kind: "subnormal", text: `${label} min`, value: smallestSubnormal, scaled: false },
    { kind: "normal", text: "min normal", value: smallestNormal, scaled: false },
  ];
  const scale = heldScale(trace, "bwd");
  const scaled = plain.slice(0, scale === 1 ? 0 : 2).map(({ kind, value }) => {
    const text = kind === "max" ? "scaled max" : "scaled min";
    return { kind, text, value: value / scale, scaled: true };
  });
  return [...plain, ...scaled];
}

const onAxis = ({ x, within }: Layout, value: number): boolean => x(value) === within(value);
const ticks = ({ range, left, right }: Layout): number[] =>
  ticksOf(range, right - left, right - left < 200 ? 26 : 44);

export function Axis({ state, layout, measure }: AxisProps & { measure: Measure }) {
  const { label } = state.store.limits.value;
  const { x, within, left, right, plotWidth } = layout;
  const taken: [number, number][] = [];
  const labels = limitsOf(state).flatMap((limit) => {
    const side = Math.sign(x(limit.value) - within(limit.value));
    if (side && (limit.scaled || limit.kind === "normal")) return [];
    const at = within(limit.value);
    // Limits that lie close together move their labels apart, or drop the format's name.
    for (const words of [limit.text, limit.text.replace(`${label} `, "")]) {
      const text = side < 0 ? `‹ ${words}` : side > 0 ? `${words} ›` : words;
      const half = measure(text, "chip") / 2 + 3;
      for (const wanted of [at, at + (limit.kind === "max" ? half - 8 : 8 - half)]) {
        const centre = Math.min(Math.max(wanted, half), plotWidth - half);
        if (taken.some(([from, to]) => centre + half > from && centre - half < to)) continue;
        taken.push([centre - half, centre + half]);
        return [{ ...limit, text, centre, side }];
      }
    }
    return [];
  });
  const drag = (event: PointerEvent): void => {
    if (
      event.buttons === 1 &&
      (event.currentTarget as Element).hasPointerCapture(event.pointerId)
    ) {
      state.zoomBy(1, 0, -event.movementX / (right - left));
    }
  };
  return (
    <svg
      class="sw-axis"
      width={plotWidth}
      role="img"
      aria-label={`Log axis from ${layout.range.map((e) => formatNumber(2 ** e)).join(" to ")}`}
      onPointerDown={(event) => event.currentTarget.setPointerCapture(event.pointerId)}
      onPointerMove={drag}
      onDblClick={() => {
        state.zoom.value = null;
      }}
    >
      {labels.map(({ text, centre, value, scaled, side }) => (
        <text
          key={text}
          class="sw-axis-limit"
          data-scaled={scaled}
          data-far={!!side}
          x={centre}
          y={13}
        >
          <title>{formatNumber(value, 5)}</title>
          {text}
        </text>
      ))}
      <text x={ZERO_LANE / 2 - 1} y={30}>
        0
      </text>
      {ticks(layout)
        .filter((exponent) => x(2 ** exponent) > left + 6)
        .map((exponent) => (
          <text key={exponent} x={x(2 ** exponent)} y={30} data-unit={exponent === 0}>
            <title>{formatNumber(2 ** exponent)}</title>
            {formatPowerOfTwo(exponent)}
          </text>
        ))}
    </svg>
  );
}

/** The bars' fills, which fade in: on a log axis, only a bar's end has a meaning. */
export function BarFills({ id }: { id: string }) {
  return DIRECTIONS.map((direction) => (
    <linearGradient key={direction} id={`${id}-${direction}`} class={`sw-${direction}`}>
      <stop stop-color="currentColor" stop-opacity={0.07} />
      <stop stop-color="currentColor" stop-opacity={0.42} offset={1} />
    </linearGradient>
  ));
}

export function Backdrop({ state, layout, id }: AxisProps & { id: string }) {
  const { x, within, left, right, plotWidth } = layout;
  const limits = limitsOf(state);
  const line = (at: number) => ({ x1: Math.round(at) + 0.5, x2: Math.round(at) + 0.5, y2: "100%" });
  return (
    <svg class="sw-backdrop" width={plotWidth} aria-hidden="true">
      <BarFills id={id} />
      {limits.map(({ kind, value, scaled }) => {
        const [from, to] = kind === "max" ? [within(value), right] : [left, within(value)];
        return (
          !scaled && <rect key={kind} data-kind={kind} x={from} width={to - from} height="100%" />
        );
      })}
      <line {...line(left - 1)} />
      {ticks(layout).map((exponent) => (
        <line key={exponent} data-unit={exponent === 0} {...line(within(2 ** exponent))} />
      ))}
      {limits
        .filter(({ value }) => onAxis(layout, value))
        .map(({ text, value, scaled }) => (
          <line key={text} class="sw-limit" data-scaled={scaled} {...line(x(value))} />
        ))}
    </svg>
  );
}
