/** The scrolling rows under their axis. Only the rows in view, and a few more, exist. */
import { useMemo, useRef, useState } from "preact/hooks";
import { IconButton } from "../ui/Icon";
import { uniqueId } from "../ui/uniqueId";
import { useSize } from "../ui/useSize";
import { Arrows } from "./Arrows";
import { Axis, Backdrop } from "./AxisView";
import { useRowWindow, useScrollPlace, useWheelZoom } from "./gestures";
import { press } from "./keys";
import { FLOW_WIDTH, layOut, ROW_HEIGHT } from "./layout";
import { RowTip } from "./RowTip";
import { RowView } from "./RowView";
import { parentRow } from "./rows";
import type { ScalesState } from "./state";

interface Hover {
  index: number;
  /** Where the tooltip goes, when the pointer is over the plot. */
  place: Record<string, string> | null;
}

export function Grid({ state }: { state: ScalesState }) {
  const frame = useRef<HTMLDivElement>(null);
  const scroller = useRef<HTMLDivElement>(null);
  const { width, height } = useSize(scroller);
  const [top, setTop] = useState(Math.floor(state.scrollTop / ROW_HEIGHT));
  const [hover, setHover] = useState<Hover | null>(null);
  const [id] = useState(uniqueId);

  const [rows, current, flat] = [state.rows.value, state.current.value, state.flat.value];
  const [low, high] = state.range.value;
  const compared = !!state.store.pair.value;
  const layout = useMemo(
    () => layOut(width, [low, high], flat, compared),
    [width, low, high, flat, compared],
  );
  const page = Math.floor(height / ROW_HEIGHT);
  const { first, end, shift } = useRowWindow(top, page, rows.length);
  const plotLeft = layout.nameWidth + FLOW_WIDTH;

  useScrollPlace(state, scroller, height);
  useWheelZoom(state, frame, layout);

  const indexAt = ({ target }: Event): number =>
    Number((target as Element).closest<HTMLElement>(".sw-row")?.dataset.index ?? -1);
  const onClick = (event: MouseEvent): void => {
    const row = rows[indexAt(event)];
    if (!row) return;
    const twisty = (event.target as Element).closest(".sw-row-twisty");
    if (twisty && row.item.type !== "tensor") state.toggle(row.item);
    else state.activate(row);
    setHover(null);
  };
  const onPointerMove = (event: PointerEvent): void => {
    const box = frame.current?.getBoundingClientRect();
    if (!box) return;
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const place = {
      ...(x < box.width - 340
        ? { left: `${x + 14}px` }
        : { right: `${Math.min(box.width - x + 14, box.width - 340)}px` }),
      ...(y < box.height - 130 ? { top: `${y + 18}px` } : { bottom: `${box.height - y + 18}px` }),
    };
    setHover({ index: indexAt(event), place: x > plotLeft ? place : null });
  };
  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (press(state, event.key, page)) event.preventDefault();
  };

  const hovered = hover && rows[hover.index];
  const above = rows[parentRow(rows, top)]?.item;
  return (
    <div
      ref={frame}
      class="sw-grid"
      data-numbers={layout.valuesWidth > 0}
      style={{
        "--sw-name-width": `${layout.nameWidth}px`,
        "--sw-plot-left": `${plotLeft}px`,
        "--sw-fwd-fill": `url(#${id}-fwd)`,
        "--sw-bwd-fill": `url(#${id}-bwd)`,
      }}
    >
      <div class="sw-grid-head">
        <div class="sw-grid-corner">
          <IconButton
            icon="unfold"
            label="Open one level"
            disabled={flat}
            onClick={() => state.changeDepth(1)}
          />
          <IconButton
            icon="fold"
            label="Close one level"
            disabled={flat}
            onClick={() => state.changeDepth(-1)}
          />
          <span class="sw-row-label">
            <bdi>{above?.type === "module" && above.path}</bdi>
          </span>
        </div>
        <Axis state={state} layout={layout} />
        {state.directions.value.map((direction) => (
          <div key={direction} class={`sw-row-value sw-${direction}`}>
            {compared ? `Δ ${direction}` : direction === "fwd" ? "forward" : "backward"}
          </div>
        ))}
      </div>
      <div class="sw-grid-body">
        <Backdrop state={state} layout={layout} id={id} />
        <div
          ref={scroller}
          class="sw-grid-scroller"
          role="treegrid"
          tabIndex={0}
          aria-label="Tensors"
          aria-rowcount={rows.length}
          aria-activedescendant={current >= first && current < end ? `${id}-${current}` : undefined}
          onScroll={({ currentTarget }) => {
            if (currentTarget.clientHeight) state.scrollTop = currentTarget.scrollTop;
            setTop(Math.floor(currentTarget.scrollTop / ROW_HEIGHT));
            setHover(null);
          }}
          onClick={onClick}
          onKeyDown={onKeyDown}
          onPointerMove={onPointerMove}
          onPointerLeave={() => setHover(null)}
        >
          <div class="sw-grid-rows" style={{ height: `${rows.length * ROW_HEIGHT}px` }}>
            {rows.slice(first, end).map(({ item, open, depth }, i) => (
              <RowView
                key={first + i - shift}
                {...{ state, item, open, depth, layout }}
                index={first + i}
                id={`${id}-${first + i}`}
                current={first + i === current}
              />
            ))}
          </div>
          {!flat && <Arrows {...{ state, first, end }} active={hover?.index ?? current} />}
        </div>
        {!rows.length && (
          <div class="sw-empty">
            <strong>No tensor matches</strong>
            Change the search, or the filters above.
          </div>
        )}
      </div>
      {hovered && !hovered.open && hover.place && (
        <RowTip state={state} row={hovered} place={hover.place} />
      )}
    </div>
  );
}
