/** The key to colours, shapes and wires. It is SVG, so that a downloaded picture can carry it. */
import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { METRIC_LABELS } from "../state/metrics";
import { formatNumber } from "../ui/format";
import type { Measure } from "../ui/measure";
import { type Looks, outlineOf } from "./Card";
import { type ColourScale, paintAt } from "./colour";
import type { Vertex } from "./grad-fns";
import type { Relation } from "./marks";
import { type Gauge, type Reading, readVertex } from "./readings";
import type { Wire } from "./scene";

const LINE = 18;
const [CELLS, CELL] = [24, 4];
const [SAMPLE, GAP] = [22, 14];

interface Key {
  width: number;
  drawing: ComponentChildren;
}

interface LegendProps {
  gauge: Gauge;
  scale: ColourScale;
  measure: Measure;
  /** Keys that would pass this go on another line. */
  width: number;
  /** Whether the lit wires are a finding's way to the loss, and not the selection's relatives. */
  finding: boolean;
}

const words = (text: string, x: number) => (
  <text class="sw-graph-note" x={x} y={13}>
    {text}
  </text>
);

function rampKey({ gauge: { direction, metric }, scale, measure }: LegendProps): Key {
  const power = (exponent: number) => formatNumber(Number(`1e${exponent}`));
  const what = `${direction === "fwd" ? "forward" : "gradient"} ${METRIC_LABELS[metric]}`;
  const [before, after] = [
    `Number and colour: ${what}, ≤ ${power(scale.low)}`,
    `≥ ${power(scale.high)}`,
  ];
  const start = measure(before, "small") + 4;
  const end = start + CELLS * CELL + 5;
  const cells = Array.from({ length: CELLS }, (_, cell) => {
    const { fill } = paintAt(scale, cell / (CELLS - 1));
    return (
      <rect key={cell} x={start + cell * CELL} y={5} width={CELL + 1} height={9} fill={fill} />
    );
  });
  return {
    width: end + measure(after, "small"),
    drawing: [words(before, 0), cells, words(after, end)],
  };
}

/** Rare marks are left out if this step has none, except the one to look out for. */
function keysOf(props: LegendProps): Key[] {
  const { gauge, measure, finding } = props;
  const { vertices } = gauge.flow;
  const key = (text: string, sample: ComponentChildren): Key => ({
    width: SAMPLE + measure(text, "small"),
    drawing: [sample, words(text, SAMPLE)],
  });
  const card = (text: string, looks: Looks, status: Reading["status"]) =>
    key(
      text,
      <g class="sw-graph-card" data-status={status} transform="translate(0 4)">
        <path class="sw-graph-face" d={outlineOf(looks, 17, 10)} />
      </g>,
    );
  const wire = (text: string, kind: Wire["kind"], relation?: Relation) =>
    key(
      text,
      <g class="sw-graph-wires" data-relation={relation}>
        <g data-kind={kind}>
          <path class="sw-graph-wire" d="M0 9.5H18" />
        </g>
      </g>,
    );
  const has = (wanted: Vertex["role"]) => vertices.some(({ role }) => role === wanted);
  const statuses = new Set(vertices.map((_, index) => readVertex(gauge, index).status));
  return [
    rampKey(props),
    card("NaN or inf", "op", "fault"),
    statuses.has("zero") && card("exactly 0", "op", "zero"),
    statuses.has("none") &&
      card(gauge.direction === "bwd" ? "no gradient" : "no value", "op", "none"),
    has("parameter") && card("weight", "parameter", "value"),
    has("input") && card("input", "input", "value"),
    wire("data flow", "gradient"),
    has("parameter") && wire("a weight's use", "weight"),
    vertices.some(({ stop }) => stop) && wire("needs no gradient", "stopped"),
    !finding && wire("feeds the selection", "gradient", "before"),
    wire(finding ? "from the finding to the loss" : "fed by it", "gradient", "after"),
  ].filter((one) => one !== false);
}

export function Legend(props: LegendProps) {
  const { gauge, scale, measure, finding } = props;
  const keys = useMemo(() => keysOf(props), [gauge, scale, measure, finding]);
  let [x, y, widest] = [0, 0, 0];
  const placed = keys.map(({ width, drawing }, i) => {
    if (x > 0 && x + width > props.width) [x, y] = [0, y + LINE];
    const transform = `translate(${x} ${y})`;
    widest = Math.max(widest, x + width + 2);
    x += width + GAP;
    return (
      <g key={i} transform={transform}>
        {drawing}
      </g>
    );
  });
  return (
    <svg class="sw-graph-legend" width={widest} height={y + LINE} role="img" aria-label="Legend">
      {placed}
    </svg>
  );
}
