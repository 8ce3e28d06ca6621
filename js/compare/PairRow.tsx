/** The parts of the Scales view that show two runs: a row's cells, its tooltip and the legend. */
import { Bar, markerPath } from "../scales/Bar";
import { barY, type Layout, ROW_HEIGHT, ZERO_LANE } from "../scales/layout";
import { type Reading, read, subjectOf, valueText } from "../scales/reading";
import type { ScalesState } from "../scales/state";
import { METRIC_LABELS } from "../state/metrics";
import type { Direction } from "../state/protocol";
import type { Item } from "../state/tree";
import { itemIn, type Pair, SIDES, type Side } from "./align";
import { difference } from "./difference";
import { Difference, Tag } from "./Tag";

interface Props {
  state: ScalesState;
  pair: Pair;
  item: Item;
}

/** For each direction that is shown, what each run reads, and how much they differ. */
function compared({ state, pair, item }: Props) {
  const { metric, run } = state.store;
  const items = { a: itemIn(item, pair.a), b: itemIn(item, pair.b) };
  const [inA, inB] = SIDES.map((side) => items[side] && subjectOf(items[side], pair[side]));
  const reading = (side: Side, direction: Direction): Reading | null => {
    const all = state.span.value === "all" && (side === "a" ? run.value : run.value.other)?.traces;
    const view = { trace: pair[side], metric: metric.value, spanned: all || [pair[side]] };
    return items[side] && read(items[side], direction, { ...view, pinned: null, closed: "output" });
  };
  return state.directions.value.map((direction) => ({
    direction,
    a: reading("a", direction),
    b: reading("b", direction),
    size: difference(pair, inA, inB, direction),
  }));
}

/** Which run has the row, if only one does. */
export function OnlyIn({ pair, item }: Omit<Props, "state">) {
  const [side, other] = SIDES.filter((one) => itemIn(item, pair[one]));
  if (!side || other) return null;
  return (
    <span class="sw-chip sw-only" data-side={side}>
      only {side.toUpperCase()}
    </span>
  );
}

/** B's marker is an outline that fits around A's, so that both show where they agree. */
function Outline(props: { direction: Direction; weight: boolean; x: number; y: number }) {
  const { direction, weight, x, y } = props;
  const centre = weight ? (direction === "fwd" ? -1 : 1) : 0;
  return (
    <path
      class="sw-outline"
      transform={`translate(${x} ${y - centre / 2}) scale(1.3)`}
      d={markerPath(direction, weight, 0, 0)}
    />
  );
}

export function PairCells({ layout, open, ...props }: Props & { layout: Layout; open: boolean }) {
  const bars = open ? [] : compared(props);
  const place = (size: number): number => (size === 0 ? ZERO_LANE / 2 - 1 : layout.within(size));
  return (
    <>
      <svg
        class="sw-row-plot sw-pair"
        width={layout.plotWidth}
        height={ROW_HEIGHT}
        aria-hidden="true"
      >
        {bars.map(({ direction, a, b }, i) => {
          const y = barY(i, bars.length);
          const reading = a ?? b;
          return (
            <g key={direction} class={`sw-${direction}`} data-only={a ? undefined : "b"}>
              {a && b && a.value >= 0 && b.value >= 0 && (
                <path class="sw-bar-trail" d={`M${place(a.value)} ${y}H${place(b.value)}`} />
              )}
              {reading && (
                <Bar
                  reading={{ ...reading, fault: a?.fault ?? b?.fault ?? null }}
                  {...{ direction, y, layout }}
                />
              )}
              {b && b.value >= 0 && (
                <Outline {...{ direction, y }} weight={b.weight} x={place(b.value)} />
              )}
            </g>
          );
        })}
      </svg>
      <div class="sw-row-values">
        {bars.map(({ direction, size }) => (
          // biome-ignore lint/a11y: a cell of a virtual list
          <div key={direction} class="sw-row-value sw-pair" role="gridcell">
            <Difference size={size} />
          </div>
        ))}
      </div>
    </>
  );
}

export function PairTip({ place, ...props }: Props & { place: Record<string, string> }) {
  const { item, state } = props;
  const columns = compared(props);
  return (
    <div class="sw-tooltip sw-row-tip" style={place} aria-hidden="true">
      <b>{item.type === "tensor" ? item.node.id : item.path}</b>
      <table>
        {SIDES.map((side) => (
          <tr key={side}>
            <td class="sw-muted">
              <Tag side={side} /> {METRIC_LABELS[state.store.metric.value]}
            </td>
            {columns.map((column) => (
              <td key={column.direction} class={`sw-${column.direction}`}>
                {column[side] ? valueText(column[side]) : "–"}
              </td>
            ))}
          </tr>
        ))}
        <tr>
          <td class="sw-muted">difference</td>
          {columns.map(({ direction, size }) => (
            <td key={direction}>
              <Difference size={size} />
            </td>
          ))}
        </tr>
      </table>
    </div>
  );
}

export function PairKeys() {
  return SIDES.map((side) => (
    <span key={side}>
      <svg class="sw-pair" width={14} height={14} aria-hidden="true">
        {side === "a" ? (
          <path class="sw-bar-marker" d={markerPath("fwd", false, 7, 7)} />
        ) : (
          <Outline direction="fwd" weight={false} x={7} y={7} />
        )}
      </svg>
      <b>run {side.toUpperCase()}</b>
    </span>
  ));
}
