/** The pointer's part in anything with a step axis: one cursor, one zoom, and picking a step. */
import { useSignal } from "@preact/signals";
import { confined, share } from "./axis";
import { type Box, px } from "./canvas";
import type { Range } from "./series";
import type { TrainingState } from "./state";

interface Props {
  state: TrainingState;
  box: Box;
  range: Range;
  /** The first step of each job that went on with the run. */
  restarts: readonly number[];
  /** Called with each click that was no drag. */
  onPick?: (event: MouseEvent) => void;
}

const DRAG_PIXELS = 6;

export function StepOverlay({ state, box, range, restarts, onPick }: Props) {
  const drag = useSignal<Range | null>(null);
  const stepAt = (event: MouseEvent): number => {
    const { left, width } = (event.currentTarget as Element).getBoundingClientRect();
    const along = Math.min(Math.max((event.clientX - left) / width, 0), 0.999999);
    return range[0] + along * (range[1] - range[0]);
  };
  const zoomTo = (to: Range) => {
    state.zoom.value = confined(to, state.extent.peek());
  };
  const percent = (step: number) => `${share(range, step) * 100}%`;
  const line = (step: number | null, kind: string) =>
    step !== null &&
    step >= range[0] &&
    step <= range[1] && (
      <div
        key={`${kind}${step}`}
        class={kind}
        data-step={Math.ceil(step)}
        style={{ left: percent(step) }}
      />
    );
  const span = drag.value && ([Math.min(...drag.value), Math.max(...drag.value)] as const);
  const dragged = span && ((span[1] - span[0]) / (range[1] - range[0])) * box.width > DRAG_PIXELS;

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the toolbar and step slider do the same by keyboard
    <div
      class="sw-overlay"
      style={px(box)}
      onPointerDown={(event) => {
        if (event.button) return;
        event.currentTarget.setPointerCapture(event.pointerId);
        drag.value = [stepAt(event), stepAt(event)];
      }}
      onPointerMove={(event) => {
        state.cursor.value = Math.round(stepAt(event));
        if (drag.value) drag.value = [drag.value[0], stepAt(event)];
      }}
      onPointerUp={(event) => {
        const start = drag.value?.[0];
        drag.value = null;
        if (start === undefined) return;
        const end = stepAt(event);
        if ((Math.abs(end - start) / (range[1] - range[0])) * box.width > DRAG_PIXELS) {
          zoomTo([Math.min(start, end), Math.max(start, end)]);
        } else {
          state.store.step.value = Math.round(end);
          onPick?.(event);
        }
      }}
      onPointerCancel={() => {
        drag.value = null;
      }}
      onPointerLeave={() => {
        state.cursor.value = null;
      }}
      onDblClick={() => state.reset()}
      onWheel={(event) => {
        const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY) || event.shiftKey;
        if (event.ctrlKey || event.metaKey) {
          const [at, factor] = [stepAt(event), Math.exp(event.deltaY / 300)];
          zoomTo([at + (range[0] - at) * factor, at + (range[1] - at) * factor]);
        } else if (sideways && state.zoom.peek()) {
          const shift = ((event.deltaX || event.deltaY) / box.width) * (range[1] - range[0]);
          zoomTo([range[0] + shift, range[1] + shift]);
        } else return;
        event.preventDefault();
      }}
    >
      {restarts.map((step) => line(step - 0.5, "sw-overlay-restart"))}
      {line(state.store.step.value, "sw-overlay-picked")}
      {line(state.cursor.value, "sw-overlay-cursor")}
      {dragged && (
        <div
          class="sw-overlay-drag"
          style={{ left: percent(span[0]), right: `${(1 - share(range, span[1])) * 100}%` }}
        />
      )}
    </div>
  );
}
