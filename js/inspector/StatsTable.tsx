/** All the statistics of one tensor, forward and backward. */
import { METRIC_LABELS } from "../state/metrics";
import { DIRECTIONS } from "../state/protocol";
import type { Stats } from "../state/stats";
import type { Store } from "../state/store";
import { isHarmless, type TensorNode, type Trace } from "../state/trace";
import { formatInteger, formatNumber } from "../ui/format";

const MAGNITUDES = {
  mean_abs: METRIC_LABELS.mean_abs,
  rms: METRIC_LABELS.rms,
  std: METRIC_LABELS.std,
  mean: "mean",
  abs_mean: METRIC_LABELS.abs_mean,
  min: "min",
  max: "max",
  abs_min: METRIC_LABELS.abs_min,
  abs_min_nonzero: "min non-zero |x|",
  abs_max: METRIC_LABELS.abs_max,
};
const COUNTS = { numel: METRIC_LABELS.numel, zeros: "zeros", nans: "NaN", infs: "inf" };

type Field = keyof typeof MAGNITUDES | keyof typeof COUNTS;

export const FIELDS = Object.entries({ ...MAGNITUDES, ...COUNTS }) as [Field, string][];

export function cellText(stats: Stats, field: Field): string {
  const value = stats[field];
  if (field in COUNTS) return formatInteger(value);
  return Number.isNaN(value) ? "–" : formatNumber(value, 4);
}

interface TableProps {
  store: Store;
  trace: Trace;
  node: TensorNode;
}

export function StatsTable({ store, trace, node }: TableProps) {
  const columns = DIRECTIONS.map((direction) => ({
    direction,
    stats: trace[direction][node.index],
    mask: isHarmless(trace, node.index, direction),
  }));
  return (
    <table class="sw-stats">
      <thead>
        <tr>
          <th class="sw-inspector-label">Statistics</th>
          <th class="sw-fwd">forward</th>
          <th class="sw-bwd">backward</th>
        </tr>
      </thead>
      <tbody>
        {FIELDS.map(([field, label]) => (
          <tr key={field} data-field={field} data-current={field === store.metric.value}>
            <th scope="row">{label}</th>
            {columns.map(({ direction, stats, mask }) => (
              <td
                key={direction}
                title={stats ? String(stats[field]) : undefined}
                data-fault={(field === "nans" || field === "infs") && !!stats?.[field] && !mask}
              >
                {stats ? cellText(stats, field) : "–"}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
