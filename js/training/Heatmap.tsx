/** The layers × steps panel: which metric, how deep, and in what colours. */
import { useLayoutEffect, useMemo } from "preact/hooks";
import type { Run } from "../state/run";
import type { Table } from "../state/table";
import { IconButton, type IconName } from "../ui/Icon";
import { Select } from "../ui/Select";
import { factsOf, families, measured } from "./catalog";
import { matcher } from "./focus";
import { HeatGrid } from "./HeatGrid";
import { joinTables } from "./heat";
import { firstLevels, layersOf, stepLevel, treeOf } from "./layers";
import { LABEL_HEIGHT } from "./paintHeatmap";
import type { TrainingState } from "./state";

const COLOURINGS = { value: "value", change: "change since start" };
/** The panel grows to name this many rows. More are squeezed into, or scrolled in, a screenful. */
const [NAMED_ROWS, SCREEN_ROWS] = [64, 32];

/** A reader for each per-layer metric, the logged ones included. */
function sourcesOf(run: Run): Map<string, () => Table> {
  const sources = new Map<string, () => Table>();
  for (const metric of measured(run)) {
    const table = run.layers.get(metric);
    if (table) sources.set(metric, () => table);
  }
  for (const [key, members] of families(run)) {
    if (members.size > 1) sources.set(key, () => joinTables(members));
  }
  return sources;
}

export function Heatmap({ state }: { state: TrainingState }) {
  const { store } = state;
  const [run, expanded, search] = [state.sideRun.value, store.expanded.value, store.search.value];
  const sources = useMemo(() => sourcesOf(run), [run.model, run.layers]);
  const chosen = state.heatMetric.value;
  const metric = sources.has(chosen) ? chosen : ([...sources.keys()][0] ?? "");
  const table = useMemo(() => sources.get(metric)?.(), [sources, metric]);
  const layers = useMemo(
    () => (table ? layersOf(table, expanded, matcher(search)) : []),
    [table?.names, expanded, search],
  );
  useLayoutEffect(() => {
    if (!table || state.opened) return;
    state.opened = true;
    if (!run.traces.length && !expanded.size) store.expanded.value = firstLevels(table);
  }, [!table]);
  if (!table) return null;

  const button = (icon: IconName, label: string, enabled: boolean, next: () => Set<string>) => (
    <IconButton
      {...{ icon, label }}
      disabled={!enabled}
      onClick={() => {
        store.expanded.value = next();
      }}
    />
  );
  const [anyOpen, anyClosed] = [true, false].map((is) => layers.some(({ open }) => open === is));
  const everything = () => {
    const holders = [...treeOf(table.names)].filter(([path, inside]) => path && inside.length);
    return new Set([...expanded, ...holders.map(([path]) => path)]);
  };
  return (
    <section
      class="sw-heatmap"
      aria-label="Layers over time"
      style={{
        "--sw-rows": `${(layers.length > NAMED_ROWS ? SCREEN_ROWS : layers.length) * LABEL_HEIGHT}px`,
      }}
    >
      <div class="sw-training-bar">
        <Select
          label="Heatmap metric"
          caption="By layer"
          value={metric}
          options={Object.fromEntries(
            Array.from(sources.keys(), (key) => [key, factsOf(run, key).label]),
          )}
          onChange={(choice) => {
            state.heatMetric.value = choice;
          }}
        />
        <Select
          label="Heatmap colour"
          caption="Colour"
          value={state.relative.value ? "change" : "value"}
          options={COLOURINGS}
          onChange={(choice) => {
            state.relative.value = choice === "change";
          }}
        />
        <span class="sw-training-levels">
          <span class="sw-muted">Rows</span>
          {button("unfold", "Open one level", !!anyClosed, () => stepLevel(layers, expanded, true))}
          {button("fold", "Close one level", !!anyOpen, () => stepLevel(layers, expanded, false))}
          {button("unfoldAll", "Open every module", !!anyClosed, everything)}
        </span>
      </div>
      {layers.length ? (
        <HeatGrid state={state} metric={metric} table={table} layers={layers} />
      ) : (
        <div class="sw-empty">No layer matches “{search}”.</div>
      )}
    </section>
  );
}
