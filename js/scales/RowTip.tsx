/** The numbers behind the row under the pointer. */
import { PairTip } from "../compare/PairRow";
import { METRIC_LABELS } from "../state/metrics";
import { stepName } from "../state/trace";
import { formatNumber, formatShape } from "../ui/format";
import { read, subjectOf, valueText } from "./reading";
import type { Row } from "./rows";
import type { ScalesState } from "./state";

interface TipProps {
  state: ScalesState;
  row: Row;
  place: Record<string, string>;
}

const spanText = (span: readonly number[] | null): string =>
  span?.map((value) => formatNumber(value)).join(" to ") ?? "–";

export function RowTip({ state, row: { item }, place }: TipProps) {
  const view = state.viewpoint.value;
  if (!view) return null;
  const pair = state.store.pair.value;
  if (pair) return <PairTip {...{ state, pair, item, place }} />;
  const node = subjectOf(item, view.trace);
  const readings = state.directions.value.map((direction) => ({
    direction,
    ...read(item, direction, view),
  }));
  const lines: [string, (reading: (typeof readings)[number]) => string][] = [
    [METRIC_LABELS[view.metric], valueText],
    ["non-zero |x|", ({ span }) => spanText(span)],
  ];
  if (item.type !== "tensor") lines.push(["inside", ({ inside }) => spanText(inside)]);
  if (view.pinned) {
    lines.push([
      `over ${stepName(view.pinned)}`,
      ({ value, ghost }) => (ghost > 0 ? `×${formatNumber(value / ghost)}` : "–"),
    ]);
  }
  return (
    <div class="sw-tooltip sw-row-tip" style={place} aria-hidden="true">
      <b>{item.type === "tensor" ? item.node.id : item.path}</b>
      {node && (
        <div class="sw-muted">
          {item.type !== "tensor" && "output "}
          {formatShape(view.trace.shapes[node.index] ?? [])} · {node.dtype}
        </div>
      )}
      <table>
        {lines.map(([label, text]) => (
          <tr key={label}>
            <td class="sw-muted">{label}</td>
            {readings.map((reading) => (
              <td key={reading.direction} class={`sw-${reading.direction}`}>
                {text(reading)}
              </td>
            ))}
          </tr>
        ))}
      </table>
    </div>
  );
}
