/** The keyboard, as in the ARIA tree pattern, plus zooming. */
import { ROW_HEIGHT } from "./layout";
import { parentRow } from "./rows";
import type { ScalesState } from "./state";

export const ZOOM_STEP = 1.5;

/** Acts on a key, and says whether it meant anything. `page` is the number of rows in view. */
export function press(state: ScalesState, key: string, page: number): boolean {
  const rows = state.rows.peek();
  const current = state.current.peek();
  const row = rows[current];
  // With no row to go on from, the first in view comes next.
  const at = row ? current : Math.ceil(state.scrollTop / ROW_HEIGHT) - 1;
  const branch = row && row.item.type !== "tensor" ? row.item : null;
  const go = (index: number): void => {
    const target = rows[Math.min(Math.max(index, 0), rows.length - 1)];
    if (target) state.select(target);
  };
  const toggle = (): void => (row ? state.activate(row) : go(at + 1));
  const actions: Record<string, () => void> = {
    ArrowDown: () => go(at + 1),
    ArrowUp: () => go(at - 1),
    PageDown: () => go(at + page),
    PageUp: () => go(at - page),
    Home: () => go(0),
    End: () => go(rows.length),
    ArrowRight: () => (branch && !row?.open ? toggle() : go(branch || !row ? at + 1 : at)),
    ArrowLeft: () => (row?.open ? toggle() : go(row?.depth ? parentRow(rows, at) : at)),
    Enter: toggle,
    " ": toggle,
    "+": () => state.zoomBy(1 / ZOOM_STEP),
    "=": () => state.zoomBy(1 / ZOOM_STEP),
    "-": () => state.zoomBy(ZOOM_STEP),
    "[": () => state.zoomBy(1, 0, -0.1),
    "]": () => state.zoomBy(1, 0, 0.1),
    "0": () => {
      state.zoom.value = null;
    },
  };
  // The first Escape is the dashboard's, and closes the inspector. The next leaves the search.
  const { selected, search, help } = state.store;
  if (selected.peek() === null && search.peek() && !help.peek()) {
    actions.Escape = () => {
      search.value = "";
    };
  }
  actions[key]?.();
  return key in actions;
}
