/** The pane that a drawing moves in, and all that the pointer and the keyboard do there. */
import type { Signal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useMemo, useRef } from "preact/hooks";
import type { Camera } from "./camera";
import type { Picture } from "./place";
import type { GraphState } from "./state";
import type { Item } from "./tree";
import type { Point } from "./wire-path";

export const ZOOM_STEP = 1.25;
const DRAG_AFTER = 4;
const KEY_PAN = 60;
const ARROWS: Record<string, [number, number]> = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

export type Hover = { item: Item; at: Point } | null;

interface ViewportProps {
  state: GraphState;
  picture: Picture;
  hover: Signal<Hover>;
  children: ComponentChildren;
}

export function Viewport({ state, picture, hover, children }: ViewportProps) {
  const { camera } = state;
  const pane = useRef<HTMLDivElement>(null);
  const drag = useRef<(Point & { moved: boolean }) | null>(null);
  const items = useMemo(() => inReadingOrder(picture), [picture]);
  const itemAt = ({ target }: Event) => {
    const key = (target as Element).closest("[data-key]")?.getAttribute("data-key");
    return items.find((item) => item.key === key);
  };
  const pointOf = ({ clientX, clientY }: MouseEvent): Point => {
    const { left = 0, top = 0 } = pane.current?.getBoundingClientRect() ?? {};
    return { x: clientX - left, y: clientY - top };
  };
  /** An item's element is replaced when it opens, so the pane itself keeps the keyboard. */
  const cursor = () => items.find(({ key }) => key === state.anchor.peek());

  const onPointerMove = (event: PointerEvent) => {
    const [from, at] = [drag.current, pointOf(event)];
    if (
      from &&
      event.buttons &&
      (from.moved || Math.hypot(at.x - from.x, at.y - from.y) > DRAG_AFTER)
    ) {
      pane.current?.setPointerCapture(event.pointerId);
      camera.pan(at.x - from.x, at.y - from.y);
      drag.current = { ...at, moved: true };
      hover.value = null;
      return;
    }
    const item = itemAt(event);
    hover.value = item && !picture.open.has(item) ? { item, at } : null;
  };
  const onClick = (event: MouseEvent) => {
    const [item, dragged] = [itemAt(event), drag.current?.moved];
    drag.current = hover.value = null;
    if (dragged) return;
    const hit = (part: string) => (event.target as Element).closest(part);
    if (!item) state.store.selected.value = null;
    else if (hit(".sw-graph-focus")) state.focusKey.value = item.key;
    else if (event.shiftKey || hit(".sw-graph-frame")) state.select(item);
    else state.activate(item);
  };
  const onWheel = (event: WheelEvent) => {
    const [dx, dy] = [event.deltaX, event.deltaY].map((d) => d * (event.deltaMode ? 20 : 1)) as [
      number,
      number,
    ];
    const zooms = event.ctrlKey || event.metaKey;
    hover.value = null;
    if (zooms) camera.zoomBy(Math.exp(-Math.max(Math.min(dy, 25), -25) / 100), pointOf(event));
    if (zooms || camera.scroll(-dx, -dy)) event.preventDefault();
  };
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [item, arrow, { key }] = [cursor(), ARROWS[event.key], event];
    if (arrow && event.shiftKey) camera.pan(-arrow[0] * KEY_PAN, -arrow[1] * KEY_PAN);
    else if (arrow) {
      const next = item ? items[items.indexOf(item) + arrow[0] + arrow[1]] : items[0];
      if (next) state.anchor.value = next.key;
    } else if (item && key === "Enter") state.activate(item);
    else if (item && key === " ") state.select(item);
    else if (item?.kind === "module" && key === "f") state.focusKey.value = item.key;
    else if (key === "+" || key === "=") camera.zoomBy(ZOOM_STEP);
    else if (key === "-") camera.zoomBy(1 / ZOOM_STEP);
    else if (key === "0") camera.fit();
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  return (
    <div
      ref={pane}
      class="sw-graph-viewport"
      role="application"
      aria-label="Autograd graph. Arrow keys move, Enter opens, Space selects, + and − zoom, 0 fits."
      aria-activedescendant={state.cursorId}
      // biome-ignore lint/a11y/noNoninteractiveTabindex: an application takes the keyboard
      tabIndex={0}
      {...{ onPointerMove, onClick, onWheel, onKeyDown }}
      onPointerDown={(event) => {
        drag.current = event.button ? null : { ...pointOf(event), moved: false };
      }}
      onPointerLeave={() => {
        hover.value = null;
      }}
    >
      <svg role="none" width="100%" height="100%">
        <Moving camera={camera}>{children}</Moving>
      </svg>
    </div>
  );
}

/** Apart from the rest, so that a pan redraws nothing. */
function Moving({ camera, children }: { camera: Camera; children: ComponentChildren }) {
  const { x, y, zoom, glide } = camera.view.value;
  const transform = `translate(${x}px, ${y}px) scale(${zoom})`;
  return (
    <g class="sw-graph-camera" data-glide={glide} style={{ transform }}>
      {children}
    </g>
  );
}

/** Execution order, with each open box just before what it holds. */
function inReadingOrder({ rects }: Picture): Item[] {
  return [...rects.keys()].sort((a, b) => (a.vertices[0] ?? 0) - (b.vertices[0] ?? 0));
}
