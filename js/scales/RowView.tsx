/** One row. It is drawn again only when its props, or the signals it reads, change. */
import { itemIn } from "../compare/align";
import { PairCells, PairChips } from "../compare/PairRow";
import { Badge } from "../findings/Badge";
import { findingsAt } from "../findings/locate";
import { findingsOf } from "../findings/state";
import { countFlags } from "../state/flags";
import { localName, type Trace } from "../state/trace";
import type { Branch, Item } from "../state/tree";
import { Flags } from "../ui/Flags";
import { formatInteger, formatShape } from "../ui/format";
import { Icon } from "../ui/Icon";
import { Bar } from "./Bar";
import { barY, type Layout, ROW_HEIGHT } from "./layout";
import { read, valueText } from "./reading";
import { nameOf, nodesOf, type Row } from "./rows";
import type { ScalesState } from "./state";

const INDENT = 11;

interface RowProps extends Omit<Row, "key"> {
  state: ScalesState;
  index: number;
  id: string;
  current: boolean;
  layout: Layout;
}

export function RowView({ state, item, open, depth, index, id, current, layout }: RowProps) {
  const view = state.viewpoint.value;
  if (!view) return null;
  const pair = state.store.pair.value;
  const trace = pair && !itemIn(item, pair.a) ? pair.b : view.trace;
  const own = (pair && itemIn(item, trace)) ?? item;
  const directions = open || pair ? [] : state.directions.value;
  const bars = directions.map((direction, i) => ({
    direction,
    reading: read(item, direction, view),
    y: barY(i, directions.length),
  }));
  const { located, active, path } = findingsOf(state.store);
  const findings = findingsAt(located.value, {
    path: item.type === "tensor" ? null : item.path,
    holds: (row) => nodesOf(item).some((node) => node.index === row),
    open,
  });
  const lit = !open && path.value.size > 0 && nodesOf(item).some((n) => path.value.has(n.index));
  return (
    // biome-ignore lint/a11y: a virtual list cannot be a table, and the grid holds the focus
    <div
      class="sw-row"
      role="row"
      id={id}
      data-index={index}
      data-name={nameOf({ item })}
      data-type={item.type}
      data-severity={lit ? active.value?.severity : undefined}
      aria-rowindex={index + 1}
      aria-level={depth + 1}
      aria-expanded={item.type === "tensor" ? undefined : open}
      aria-selected={current}
      style={{ top: `${index * ROW_HEIGHT}px` }}
    >
      {/* biome-ignore lint/a11y: as above */}
      <div class="sw-row-name" role="gridcell" style={indent(depth, layout)}>
        <span class="sw-row-twisty">{item.type !== "tensor" && <Icon name="right" />}</span>
        <Badge findings={findings} />
        <Name item={own} trace={trace} flat={state.flat.value} />
        {pair && <PairChips {...{ state, pair, item, open }} />}
        {!open && !pair && (
          <Flags counts={countFlags(nodesOf(item), view.trace, state.store.limits.value)} />
        )}
      </div>
      {pair ? (
        <PairCells {...{ state, pair, item, open, layout }} />
      ) : (
        <svg class="sw-row-plot" width={layout.plotWidth} height={ROW_HEIGHT} aria-hidden="true">
          {bars.map((bar) => (
            <Bar key={bar.direction} {...bar} layout={layout} />
          ))}
        </svg>
      )}
      {bars.map(({ direction, reading }) => (
        // biome-ignore lint/a11y: as above
        <div key={direction} class="sw-row-value" role="gridcell" data-fault={reading.fault}>
          {valueText(reading)}
        </div>
      ))}
    </div>
  );
}

/** The background draws a guide line for each level above. */
function indent(depth: number, { nameWidth }: Layout): Record<string, string> {
  const pixels = Math.min(depth * INDENT, Math.round(0.45 * nameWidth));
  return { paddingLeft: `${5 + pixels}px`, backgroundSize: `${pixels}px 100%` };
}

/** A number alone says little, so `3` in the list `h` reads `h.3`. */
function labelOf({ label, path }: Branch): string {
  return /^\d+$/.test(label) ? path.split(".").slice(-2).join(".") : label;
}

function Name({ item, trace, flat }: { item: Item; trace: Trace; flat: boolean }) {
  if (item.type === "tensor") {
    const { node } = item;
    const role = node.kind === "input" && localName(node) !== node.op ? `${node.op} ` : "";
    return (
      <>
        <span class="sw-row-label" data-view={node.view || undefined}>
          <bdi>{flat ? node.id : localName(node)}</bdi>
        </span>{" "}
        <span class="sw-row-detail">
          {trace.notes.get(node.index) ?? role + formatShape(trace.shapes[node.index] ?? [])}
        </span>
      </>
    );
  }
  const { visit, visits, path } = item;
  const times = visit ? `${visit} of ${visits}` : `×${formatInteger(visits)}`;
  return (
    <>
      <span class="sw-row-label">
        <bdi>{labelOf(item)}</bdi>
      </span>{" "}
      <span class="sw-row-detail">
        {[visits > 1 && times, trace.structure.modules.get(path)].filter(Boolean).join(" · ")}
      </span>
    </>
  );
}
