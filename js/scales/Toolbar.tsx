import { IconButton } from "../ui/Icon";
import { Select } from "../ui/Select";
import { ZOOM_STEP } from "./keys";
import type { Order } from "./rows";
import type { Filter, ScalesState } from "./state";

const ORDERS = {
  execution: "Execution order",
  "fwd largest": "Largest forward",
  "fwd smallest": "Smallest forward",
  "bwd largest": "Largest backward",
  "bwd smallest": "Smallest backward",
};
const COMPARED_ORDERS: Record<Order, string> = {
  ...ORDERS,
  "fwd different": "Most different forward",
  "bwd different": "Most different backward",
};
const SPANS = { step: "Min/max: this step", all: "Min/max: all steps" };
const FILTERS: [Filter, text: string, title: string][][] = [
  [
    ["fwd", "Forward", "Show the values of tensors"],
    ["bwd", "Backward", "Show their gradients"],
  ],
  [
    ["activations", "Activations", "Show inputs and the outputs of ops"],
    ["weights", "Weights", "Show parameters"],
    ["views", "Views", "Show views and no-ops, which hold the same values as their source"],
  ],
];

export function Toolbar({ state }: { state: ScalesState }) {
  const shown = state.shown.value;
  return (
    <div class="sw-toolbar sw-scales-toolbar">
      {FILTERS.map((group) => (
        <span key={group[0]?.[0]} class="sw-filters">
          {group.map(([filter, text, title]) => (
            <button
              key={filter}
              type="button"
              class="sw-button"
              data-filter={filter}
              title={title}
              aria-pressed={shown[filter]}
              onClick={() => {
                state.shown.value = { ...shown, [filter]: !shown[filter] };
              }}
            >
              {text}
            </button>
          ))}
        </span>
      ))}
      <span class="sw-scales-options">
        <Select
          label="Sort"
          value={state.order.value}
          options={state.store.pair.value ? COMPARED_ORDERS : (ORDERS as typeof COMPARED_ORDERS)}
          onChange={(order) => {
            state.order.value = order;
          }}
        />
        <Select
          label="Min/max lines"
          value={state.span.value}
          options={SPANS}
          onChange={(span) => {
            state.span.value = span;
          }}
        />
        <span class="sw-filters">
          <IconButton icon="minus" label="Zoom out" onClick={() => state.zoomBy(ZOOM_STEP)} />
          <IconButton icon="plus" label="Zoom in" onClick={() => state.zoomBy(1 / ZOOM_STEP)} />
          <IconButton
            icon="fit"
            label="Fit the axis"
            disabled={!state.zoom.value}
            onClick={() => {
              state.zoom.value = null;
            }}
          />
        </span>
      </span>
    </div>
  );
}
