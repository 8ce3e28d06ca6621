/** The layers × steps panel: which metric, how deep, and in what colours. */
import { useLayoutEffect, useMemo } from "preact/hooks";
import type { Run } from "../state/run";
import type { Table } from "../state/table";
import { IconButton, type IconName } from "../ui/Icon";
import { Select } from "../ui/Select";
import { BUILT_IN, families } from "./catalog";
import { matcher } from "./focus";
import { HeatGrid } from "./HeatGrid";
import { joinTables } from "./heat";
import { firstLevels, layersOf, stepLevel, treeOf } from "./layers";
import type { TrainingState } from "./state";

/** A reader for each per-layer metric, the logged ones included. */
function sourcesOf(run: Run): Map<string, () => Table> {
  const sources = new Map<string, () => Table>();
  for (const metric of new Set([...BUILT_IN.keys(), ...run.layers.keys()])) {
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
    <section class="sw-heatmap" aria-label="Layers over time">
      <div class="sw-training-bar">
        <Select
          label="Heatmap metric"
          value={metric}
          options={Object.fromEntries(
            Array.from(sources.keys(), (key) => [key, BUILT_IN.get(key)?.title ?? key]),
          )}
          onChange={(choice) => {
            state.heatMetric.value = choice;
          }}
        />
        <button
          type="button"
          class="sw-button"
          aria-pressed={state.relative.value}
          title="Colour each layer by its change since its first value"
          onClick={() => {
            state.relative.value = !state.relative.value;
          }}
        >
          Relative
        </button>
        <span class="sw-training-levels">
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
