/** The breadcrumb, and the choices of what the graph shows. */
import type { Signal } from "@preact/signals";
import type { Direction } from "../state/protocol";
import type { TensorNode } from "../state/trace";
import { formatInteger } from "../ui/format";
import { Select } from "../ui/Select";
import type { GraphState } from "./state";
import { boxesAround, type Item } from "./tree";

const COLOURS = { bwd: "Gradients", fwd: "Forward values" };

interface ToolbarProps {
  state: GraphState;
  direction: Direction;
  /** The tensors that the search finds. */
  found: readonly TensorNode[] | null;
}

export function Toolbar({ state, direction, found }: ToolbarProps) {
  return (
    <div class="sw-toolbar sw-graph-toolbar">
      <Breadcrumb state={state} />
      <span class="sw-spacer" />
      {found && <NextMatch state={state} found={found} />}
      <Select
        label="Colour by"
        caption="Colour by"
        value={direction}
        options={COLOURS}
        onChange={(choice) => {
          state.direction.value = choice;
        }}
      />
      <Toggle on={state.saved} label="Saved memory" hint="Show what each op saves for backward" />
      <Toggle
        on={state.bookkeeping}
        label="All nodes"
        hint="Also show views, transposes, buffers and masks, with grad_fn names"
      />
    </div>
  );
}

function Toggle({ on, label, hint }: { on: Signal<boolean>; label: string; hint: string }) {
  const flip = () => {
    on.value = !on.value;
  };
  return (
    <button type="button" class="sw-button" title={hint} aria-pressed={on.value} onClick={flip}>
      {label}
    </button>
  );
}

/** The modules down to what was last clicked or selected. A click shows only that one. */
function Breadcrumb({ state }: { state: GraphState }) {
  const focus = state.focus.value;
  const trailOf = (item: Item | null | undefined) => (item ? [item, ...boxesAround(item)] : []);
  const selected = trailOf(state.anchoredItem());
  const trail = (!focus || selected.includes(focus) ? selected : trailOf(focus))
    .filter(({ kind, parent }) => kind === "module" && parent)
    .reverse()
    // `block.0` already names the list `block`.
    .filter((box, i, all) => box === focus || !all[i + 1]?.title.startsWith(`${box.title}.`));
  const crumb = (box: Item | null, text: string) => (
    <button
      key={box?.key}
      type="button"
      aria-current={box === focus}
      title={box ? `Show only ${box.path}` : "Show the whole graph"}
      onClick={() => {
        state.focusKey.value = box?.key ?? null;
      }}
    >
      {text}
    </button>
  );
  return (
    <nav class="sw-graph-crumbs" aria-label="Module in focus">
      {crumb(null, state.store.run.value.status?.model.name || "Whole graph")}
      {trail.map((box) => crumb(box, box.title))}
    </nav>
  );
}

function NextMatch({ state, found }: { state: GraphState; found: readonly TensorNode[] }) {
  const ids = found.map(({ id }) => id);
  const at = ids.indexOf(state.store.selectedId.value ?? "");
  const next = ids[(at + 1) % ids.length];
  const count = `${at < 0 ? "" : `${at + 1} of `}${formatInteger(ids.length)}`;
  return (
    <button
      type="button"
      class="sw-button"
      title="Go to the next match"
      disabled={next === undefined}
      onClick={() => next !== undefined && state.store.reveal(next)}
    >
      {next === undefined ? "No match" : `${count} found ›`}
    </button>
  );
}
