/** The inspector's histogram and statistics for two runs. */
import { Histogram } from "../inspector/Histogram";
import { cellText, FIELDS } from "../inspector/StatsTable";
import { subjectNamed } from "../inspector/subject";
import { DIRECTIONS, type Direction } from "../state/protocol";
import { captureName } from "../state/shownStep";
import type { Stats } from "../state/stats";
import type { Store } from "../state/store";
import { formatNumber, formatShape } from "../ui/format";
import { type Pair, SIDES } from "./align";
import { difference } from "./difference";
import { Difference, Tag } from "./Tag";

/** Rows that are left out when both runs have none. */
const RARE = new Set(["zeros", "nans", "infs"]);
/** Rows that others already tell. */
const IMPLIED = new Set(["abs_mean", "abs_min"]);

export function PairMeasures({ store, pair, name }: { store: Store; pair: Pair; name: string }) {
  const [a, b] = SIDES.map((side) => {
    const node = subjectNamed(name, pair[side].structure)?.shown;
    return node ? { trace: pair[side], node } : undefined;
  });
  const main = a ?? b;
  if (!main) return null;
  return (
    <>
      <section class="sw-pair-facts">
        {SIDES.map((side) => {
          const own = { a, b }[side];
          const { index = -1, dtype } = own?.node ?? {};
          const shape = formatShape(pair[side].shapes[index] ?? []);
          const facts = [captureName(pair[side]), shape, dtype, pair[side].notes.get(index)].filter(
            Boolean,
          );
          return (
            <span key={side}>
              <Tag side={side} /> {own ? facts.join(" · ") : "not in this run"}
            </span>
          );
        })}
      </section>
      <section>
        <div class="sw-inspector-label">
          Magnitudes{main.node.id !== name && " of the output"}{" "}
          {a && b && <small class="sw-muted">A filled, B outlined</small>}
        </div>
        <Histogram {...main} other={a && b} format={store.limits.value} />
      </section>
      {DIRECTIONS.map((direction) => (
        <Table
          key={direction}
          {...{ store, direction }}
          both={[a, b].map((own) => own?.trace[direction][own.node.index] ?? null)}
          size={difference(pair, a?.node, b?.node, direction)}
        />
      ))}
    </>
  );
}

interface TableProps {
  store: Store;
  direction: Direction;
  both: (Stats | null)[];
  size: number;
}

function Table({ store, direction, both, size }: TableProps) {
  if (!both.some(Boolean)) return null;
  const metric = store.metric.value;
  const fields = FIELDS.filter(([field]) =>
    RARE.has(field)
      ? both.some((stats) => stats?.[field])
      : field === metric || !IMPLIED.has(field),
  );
  return (
    <table class="sw-stats sw-pair" data-direction={direction}>
      <thead>
        <tr>
          <th class={`sw-${direction}`}>
            {direction === "fwd" ? "forward" : "backward"} <Difference size={size} />
          </th>
          {SIDES.map((side) => (
            <th key={side}>
              <Tag side={side} />
            </th>
          ))}
          <th class="sw-muted">B ÷ A</th>
        </tr>
      </thead>
      <tbody>
        {fields.map(([field, label]) => {
          const ratio = (both[1]?.[field] ?? Number.NaN) / (both[0]?.[field] ?? Number.NaN);
          return (
            <tr key={field} data-field={field} data-current={field === metric}>
              <th scope="row">{label}</th>
              {both.map((stats, i) => (
                <td key={SIDES[i]} title={stats ? String(stats[field]) : undefined}>
                  {stats ? cellText(stats, field) : "–"}
                </td>
              ))}
              <td class="sw-muted">{Number.isFinite(ratio) ? formatNumber(ratio) : "–"}</td>
            </tr>
          );
        })}
      </tbody>
    </table>
  );
}
