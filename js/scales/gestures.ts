/** How the grid scrolls and zooms. */
import { useEffect, useLayoutEffect, useRef } from "preact/hooks";
import { type Layout, ROW_HEIGHT } from "./layout";
import type { Row } from "./rows";
import type { ScalesState } from "./state";

type ElementRef = { readonly current: HTMLElement | null };

/** Scrolls to where the state says after a change of tab or of list, and follows the selection. */
export function useScrollPlace(state: ScalesState, scroller: ElementRef, height: number): void {
  const at = state.current.value;
  const row = state.rows.value[at];
  const returns = useRef(state.returns.value);
  const earlier = useRef({ rows: [] as readonly Row[], list: state.list.value });
  useLayoutEffect(() => {
    scroller.current?.scrollTo({ top: state.scrollTop });
  }, [state.list.value]);
  useLayoutEffect(() => {
    const element = scroller.current;
    if (!element || !height || !row) return;
    const { item, open } = row;
    const returned = returns.current !== state.returns.peek();
    returns.current = state.returns.peek();
    // Clearing the selection moves nothing, and a change of list has set its own place.
    const stays =
      state.store.selected.peek() === null || earlier.current.list !== state.list.peek();
    if (stays && !returned) return;
    const selected = state.place.peek();
    if (item.type === "fold" && !open && item.nodes.some(({ id }) => id === selected)) {
      if (!state.isCursor(row)) state.toggle(item);
    }
    // A module that was opened here brings as many of its children into view as fit.
    const rows = state.rows.peek();
    const after = rows.findIndex(({ depth }, i) => i > at && depth <= row.depth);
    const opened = open && earlier.current.rows.some((old) => old.key === row.key && !old.open);
    const bottom = ROW_HEIGHT * (opened ? (after < 0 ? rows.length : after) : at + 1);
    const y = at * ROW_HEIGHT;
    const nearest = Math.min(Math.max(element.scrollTop, bottom - height), y);
    const far = !state.isCursor(row) && Math.abs(nearest - element.scrollTop) > ROW_HEIGHT;
    element.scrollTop = far ? y - ROW_HEIGHT * Math.floor(height / ROW_HEIGHT / 3) : nearest;
  }, [
    state.store.selectedId.value,
    state.returns.value,
    state.isCursor(row) && row?.key,
    state.isCursor(row) && row?.open,
    row?.item.type === "tensor",
    height > 0,
  ]);
  useLayoutEffect(() => {
    earlier.current = { rows: state.rows.peek(), list: state.list.peek() };
  });
}

/** The wheel zooms with Ctrl, which is also how a pinch arrives. */
export function useWheelZoom(state: ScalesState, frame: ElementRef, layout: Layout): void {
  useEffect(() => {
    const element = frame.current;
    const onWheel = (event: WheelEvent): void => {
      if (!element || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      const x = event.clientX - element.getBoundingClientRect().left - layout.plotLeft;
      const at = Math.min(Math.max((x - layout.left) / (layout.right - layout.left), 0), 1);
      state.zoomBy(Math.exp(Math.min(Math.max(event.deltaY / 100, -0.3), 0.3)), at);
    };
    element?.addEventListener("wheel", onWheel, { passive: false });
    return () => element?.removeEventListener("wheel", onWheel);
  }, [layout]);
}

const SPARE_ROWS = 4;

interface RowWindow {
  first: number;
  end: number;
  /** A row's key is its index less this. */
  shift: number;
}

/**
 * The rows to draw when `top` is the first in view. A jump replaces them all, so it draws no spare
 * ones, and hands on the old rows' keys: filling elements in again costs less than making them.
 */
export function useRowWindow(top: number, page: number, count: number): RowWindow {
  const last = useRef({ top, shift: 0 }).current;
  const jumped = Math.abs(top - last.top) > page;
  if (jumped) last.shift += top - last.top;
  last.top = top;
  const spare = jumped ? 0 : SPARE_ROWS;
  const end = Math.min(top + page + 2 + spare, count);
  return { first: Math.max(Math.min(top, end - page - 1) - spare, 0), end, shift: last.shift };
}
