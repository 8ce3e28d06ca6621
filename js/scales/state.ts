/** The Scales view's own settings, and all that follows from them. They outlive a tab switch. */
import { batch, computed, signal } from "@preact/signals";
import { byDifference } from "../compare/difference";
import { lineage } from "../state/paths";
import { DIRECTIONS, type Direction } from "../state/protocol";
import type { Store } from "../state/store";
import type { TensorNode } from "../state/trace";
import { type Branch, rootOf } from "../state/tree";
import { fittedRange, type Range, zoomed } from "./axis";
import { arrowsBetween } from "./flow";
import type { Viewpoint } from "./reading";
import {
  findRow,
  flatRows,
  matching,
  nameOf,
  type Order,
  type Row,
  sorted,
  treeRows,
} from "./rows";

export type Filter = "weights" | "activations" | "views" | Direction;

export class ScalesState {
  readonly shown = signal<Readonly<Record<Filter, boolean>>>({
    weights: true,
    activations: true,
    views: false,
    fwd: true,
    bwd: true,
  });
  readonly order = signal<Order>("execution");
  readonly span = signal<"step" | "all">("step");
  /** Null fits the data. */
  readonly zoom = signal<Range | null>(null);
  scrollTop = 0;
  private readonly unfolded = signal<ReadonlySet<string>>(new Set());
  /** Tells apart rows that select the same thing, while that thing stays selected. */
  private readonly cursor = signal<{ key: string; selected: string | null } | null>(null);

  constructor(readonly store: Store) {}

  private passes({ kind, view }: TensorNode): boolean {
    const { weights, activations, views } = this.shown.value;
    return (kind === "parameter" ? weights : activations) && (views || !view);
  }

  /** A pruned tensor still gets its row while it is selected. */
  private readonly exception = computed(() => {
    const node = this.store.listed.value?.byId.get(this.store.selected.value ?? "");
    return node?.view && this.shown.value.activations && !this.passes(node) ? node : null;
  });

  private readonly root = computed(() => {
    const nodes = this.store.listed.value?.nodes ?? [];
    const exception = this.exception.value;
    return rootOf(nodes.filter((node) => this.passes(node) || node === exception));
  });

  readonly flat = computed(
    () => this.order.value !== "execution" || this.store.search.value.trim() !== "",
  );

  readonly rows = computed<readonly Row[]>(() => {
    const { store } = this;
    const structure = store.listed.value;
    if (!structure) return [];
    if (!this.flat.value) {
      const open = { module: store.expanded.value, fold: this.unfolded.value };
      return treeRows(this.root.value, structure, ({ type, path }) => open[type].has(path));
    }
    const found = matching(this.root.value.nodes, structure, store.search.value);
    const order = this.order.value;
    if (order === "execution" || !store.trace.value) return flatRows(found);
    if (order.endsWith("different") && store.pair.value) {
      const direction = order.startsWith("fwd") ? "fwd" : "bwd";
      return flatRows(byDifference(found, store.pair.value, direction));
    }
    return flatRows(sorted(found, store.trace.value, store.metric.value, order));
  });

  readonly arrows = computed(() => {
    const structure = this.store.listed.value;
    return structure && !this.flat.value ? arrowsBetween(this.rows.value, structure) : [];
  });

  private readonly cursorKey = computed(() => {
    const cursor = this.cursor.value;
    return cursor?.selected === this.store.selected.value ? cursor.key : null;
  });

  /** The index of the row that keys act on, or -1. */
  readonly current = computed(() => {
    const rows = this.rows.value;
    const [structure, selected] = [this.store.listed.value, this.store.selected.value];
    const key = this.cursorKey.value;
    const at = key === null ? -1 : rows.findIndex((row) => row.key === key);
    return at < 0 && structure && selected !== null ? findRow(rows, structure, selected) : at;
  });

  readonly directions = computed(() => DIRECTIONS.filter((one) => this.shown.value[one]));

  private readonly traces = computed(() => this.store.run.value.traces);

  readonly viewpoint = computed<Viewpoint | null>(() => {
    const { trace, metric, pinned } = this.store;
    if (!trace.value) return null;
    const spanned = this.span.value === "all" ? this.traces.value : [trace.value];
    return { trace: trace.value, metric: metric.value, pinned: pinned.value, spanned };
  });

  readonly range = computed<Range>(() => {
    const view = this.viewpoint.value;
    if (this.zoom.value || !view) return this.zoom.value ?? [0, 1];
    const ghost = this.store.pair.value?.b ?? view.pinned;
    const shown = ghost ? [...view.spanned, ghost] : view.spanned;
    return fittedRange(shown, this.traces.value, view.metric, this.store.limits.value);
  });

  /** Whether the user came to this row here, and not by selecting something elsewhere. */
  isCursor(row: Row | undefined): boolean {
    return this.cursorKey.value === row?.key;
  }

  zoomBy(factor: number, at?: number, by?: number): void {
    this.zoom.value = zoomed(this.range.peek(), factor, at, by);
  }

  select(row: Row): void {
    const selected = nameOf(row) ?? this.store.selected.peek();
    batch(() => {
      this.cursor.value = { key: row.key, selected };
      this.store.selected.value = selected;
    });
  }

  toggle({ type, path }: Branch): void {
    if (type === "module") {
      this.store.toggle(path);
      return;
    }
    const next = new Set(this.unfolded.peek());
    if (!next.delete(path)) next.add(path);
    this.unfolded.value = next;
  }

  /** What a click does. */
  activate(row: Row): void {
    batch(() => {
      this.select(row);
      if (row.item.type !== "tensor") this.toggle(row.item);
    });
  }

  /** Opens every module that shows as a closed row, or closes the deepest that are open. */
  changeDepth(by: 1 | -1): void {
    const modules = this.rows.peek().flatMap(({ item, open, depth }) => {
      return item.type === "module" && open === by < 0 ? [{ path: item.path, depth }] : [];
    });
    const deepest = modules.reduce((most, { depth }) => Math.max(most, depth), 0);
    const next = new Set(this.store.expanded.peek());
    for (const { path, depth } of modules) {
      if (by > 0) for (const open of lineage(path)) next.add(open);
      else if (depth === deepest) next.delete(path);
    }
    this.store.expanded.value = next;
  }
}

const states = new WeakMap<Store, ScalesState>();

export function scalesState(store: Store): ScalesState {
  const state = states.get(store) ?? new ScalesState(store);
  states.set(store, state);
  return state;
}
